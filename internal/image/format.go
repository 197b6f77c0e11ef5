package image

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// qemu-img also takes protocols and filters, such as nbd and vvfat, as formats. These
// lists keep them out.
var (
	writableFormats = []string{"raw", "qcow2", "vmdk", "vdi", "vhdx", "vpc", "qcow", "qed", "parallels"}
	readableFormats = append(slices.Clone(writableFormats), "dmg", "bochs", "cloop")
)

var formatByExtension = map[string]string{
	".raw":   "raw",
	".iso":   "raw",
	".qcow2": "qcow2",
	".vmdk":  "vmdk",
	".vdi":   "vdi",
	".vhdx":  "vhdx",
	".vhd":   "vpc",
}

// formatOfName returns "" if the extension tells nothing.
func formatOfName(path string) string {
	return formatByExtension[strings.ToLower(filepath.Ext(path))]
}

// parseFormat returns qemu-img's name for a format, or "" if none is given.
func parseFormat(given string, known []string) (string, error) {
	format := strings.ToLower(strings.TrimSpace(given))
	if format == "vhd" {
		format = "vpc"
	}
	if format != "" && !slices.Contains(known, format) {
		return "", fmt.Errorf("the image format %q is not supported; --format takes %s", given,
			strings.Replace(strings.Join(known, ", "), "vpc", "vhd (or vpc)", 1))
	}
	return format, nil
}
