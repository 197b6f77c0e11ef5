package image

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Inspect checks that path is an image that can be copied. A format of "" is detected,
// except that a block device and a name ending in .raw or .iso are raw. Unless
// allowOtherFiles, an image that refers to any other file is refused.
func Inspect(ctx context.Context, path, format string, allowOtherFiles bool) (Image, error) {
	format, err := parseFormat(format, readableFormats)
	if err != nil {
		return Image{}, err
	}
	if path, err = filepath.Abs(path); err != nil {
		return Image{}, err
	}
	image, err := inspect(ctx, path, format, allowOtherFiles)
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok && pathErr.Path == path {
		err = pathErr.Err
	}
	if err != nil && !errors.Is(err, errNotInstalled) {
		err = fmt.Errorf("image %s: %w", path, err)
	}
	return image, err
}

func inspect(ctx context.Context, path, format string, allowOtherFiles bool) (Image, error) {
	stat, err := os.Stat(path)
	if err != nil {
		return Image{}, err
	}
	blockDevice := stat.Mode().Type() == fs.ModeDevice
	if !blockDevice && !stat.Mode().IsRegular() {
		return Image{}, errors.New("it is neither a file nor a block device; save a stream to a file first")
	}
	if format == "" && (blockDevice || formatOfName(path) == "raw") {
		format = "raw"
	}
	h, err := readHeader(path)
	if err != nil {
		return Image{}, err
	}
	if err := checkHeader(h, format, allowOtherFiles); err != nil {
		return Image{}, err
	}
	info, err := queryInfo(ctx, path, format)
	if err != nil {
		return Image{}, err
	}
	if format == "" {
		if err := checkDetected(info.Format, formatOfName(path)); err != nil {
			return Image{}, err
		}
	}
	if err := info.check(allowOtherFiles); err != nil {
		return Image{}, err
	}
	if info.BackingFile != "" {
		if _, err := output(ctx, "info", "--backing-chain", "-f", info.Format, path); err != nil {
			return Image{}, fmt.Errorf("its backing files cannot be opened: %w", err)
		}
	}
	if info.Format == "qcow2" {
		if err := checkNotTruncated(ctx, path); err != nil {
			return Image{}, err
		}
	}
	return Image{Path: path, Format: info.Format, Size: info.VirtualSize}, nil
}

// checkHeader comes before qemu-img, whose info command opens a VMDK's extents and, in
// older versions, a qcow2 data file. Either may name a server instead of a file.
func checkHeader(h *header, format string, allowOtherFiles bool) error {
	mayBe := func(f string) bool { return format == "" || format == f }
	switch program := h.decompressor(); {
	case format != "raw" && program != "":
		return fmt.Errorf("it is compressed; unpack it with %s -d, or give --format raw to copy its bytes as they are", program)
	case mayBe("vpc") && h.isDifferencingVHD():
		return errors.New("it is a differencing VHD, whose parent qemu-img cannot read; merge it with its parent first")
	case allowOtherFiles:
		return nil
	case mayBe("qcow2") && h.isQCOW2WithDataFile():
		return otherFileError("an external data file")
	case format == "vmdk" && !h.hasMagic("KDMV") && h.isVMDKDescriptor(format):
		return fmt.Errorf("if it is a VMDK at all, %w", otherFileError("extents in other files"))
	case mayBe("vmdk") && h.isVMDKDescriptor(format):
		return otherFileError("extents in other files")
	}
	return nil
}

func otherFileError(what string) error {
	return fmt.Errorf("it refers to %s, which could copy any file of this host onto the disk; if you trust the image, give --allow-backing-file", what)
}

// checkDetected refuses what qemu-img calls raw only for want of a header.
func checkDetected(detected, byName string) error {
	switch {
	case detected != "raw" || byName == "":
		return nil
	case byName == "vpc":
		return errors.New("it has no VHD header; give --format vhd if it is a fixed-size VHD, or --format raw if it is raw; otherwise it is damaged, so fetch it again")
	}
	return fmt.Errorf("it has no %s header, so it is damaged or misnamed; fetch it again, or give --format raw if it is raw", byName)
}

// imageInfo is part of QEMU's ImageInfo.
type imageInfo struct {
	Filename       string `json:"filename"`
	Format         string `json:"format"`
	VirtualSize    uint64 `json:"virtual-size"`
	Encrypted      bool   `json:"encrypted"`
	BackingFile    string `json:"backing-filename"`
	FormatSpecific struct {
		Data struct {
			DataFile string `json:"data-file"`
			Extents  []struct {
				Filename string `json:"filename"`
			} `json:"extents"`
		} `json:"data"`
	} `json:"format-specific"`
}

func queryInfo(ctx context.Context, path, format string) (*imageInfo, error) {
	args := []string{"info", "--output=json"}
	if format != "" {
		args = append(args, "-f", format)
	}
	stdout, err := output(ctx, append(args, path)...)
	if err != nil {
		return nil, err
	}
	info := new(imageInfo)
	if err := json.Unmarshal(stdout, info); err != nil {
		return nil, fmt.Errorf("reading the output of qemu-img info: %w", err)
	}
	return info, nil
}

func (i *imageInfo) check(allowOtherFiles bool) error {
	switch other := i.otherFile(); {
	case i.Format == "luks":
		return errors.New("it is encrypted with LUKS; decrypt it with qemu-img convert, or give --format raw to copy it encrypted")
	case i.Encrypted:
		return errors.New("it is encrypted; decrypt it with qemu-img convert first")
	case !slices.Contains(readableFormats, i.Format):
		return fmt.Errorf("its format, %s, is not supported; turn it into qcow2 with qemu-img convert", i.Format)
	case other != "" && !allowOtherFiles:
		return otherFileError(other)
	case i.VirtualSize == 0:
		return errors.New("it is empty")
	}
	return nil
}

// otherFile describes a file that the image refers to, or returns "".
func (i *imageInfo) otherFile() string {
	if i.BackingFile != "" {
		return fmt.Sprintf("the backing file %q", i.BackingFile)
	}
	data := i.FormatSpecific.Data
	if data.DataFile != "" {
		return fmt.Sprintf("the data file %q", data.DataFile)
	}
	for _, extent := range data.Extents {
		if extent.Filename != i.Filename {
			return fmt.Sprintf("the extent %q", extent.Filename)
		}
	}
	return ""
}

// checkNotTruncated catches a download that broke off: qemu-img would copy zeroes for
// the clusters that are missing. Other findings, such as the stale refcounts that a crash
// leaves, do not affect reading.
func checkNotTruncated(ctx context.Context, path string) error {
	_, err := output(ctx, "check", "-q", "-f", "qcow2", path)
	exit, found := errors.AsType[*exitError](err)
	switch {
	case !found:
		return err
	case strings.Contains(exit.stderr, "exceeding the end of the file"):
		return errors.New("it is truncated: its tables point past the end of the file; fetch it again")
	}
	return nil
}
