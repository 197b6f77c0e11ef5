package image

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"regexp"
)

// header is the start of an image, padded with zeroes. It answers what qemu-img does not
// tell, or tells only after it has opened the files that the image names.
type header [4096]byte

func readHeader(path string) (*header, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	h := new(header)
	if _, err := f.ReadAt(h[:], 0); err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	return h, nil
}

func (h *header) hasMagic(magic string) bool { return bytes.HasPrefix(h[:], []byte(magic)) }

// decompressor returns the program that unpacks the file, or "".
func (h *header) decompressor() string {
	for magic, program := range map[string]string{
		"\xfd7zXZ\x00":     "xz",
		"\x1f\x8b\x08":     "gzip",
		"\x28\xb5\x2f\xfd": "zstd",
		"BZh":              "bzip2",
	} {
		if h.hasMagic(magic) {
			return program
		}
	}
	return ""
}

func (h *header) isQCOW2WithDataFile() bool {
	const versionOffset, incompatibleFeaturesOffset, externalDataFile = 4, 72, 1 << 2
	return h.hasMagic("QFI\xfb") && binary.BigEndian.Uint32(h[versionOffset:]) >= 3 &&
		binary.BigEndian.Uint64(h[incompatibleFeaturesOffset:])&externalDataFile != 0
}

var vmdkDescriptorStart = regexp.MustCompile(`\A(#.*\n| *\r?\n)*version=[123]\r?\n`)

// isVMDKDescriptor tells whether the file is a list of extents. The format is "" or vmdk.
func (h *header) isVMDKDescriptor(format string) bool {
	const capacityOffset = 12
	switch {
	case h.hasMagic("KDMV"):
		// Without a capacity of its own, a sparse extent stands for its embedded descriptor.
		return binary.LittleEndian.Uint64(h[capacityOffset:]) == 0
	case h.hasMagic("COWD"):
		return false
	case format == "vmdk":
		return !bytes.HasPrefix(h[:], []byte{0}) // qemu-img reads any text as one
	}
	return vmdkDescriptorStart.Match(h[:])
}

// isDifferencingVHD matters because qemu-img ignores the parent, and reads zeroes in
// place of its data.
func (h *header) isDifferencingVHD() bool {
	const diskTypeOffset, differencing = 60, 4
	return h.hasMagic("conectix") && binary.BigEndian.Uint32(h[diskTypeOffset:]) == differencing
}
