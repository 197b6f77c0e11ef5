package vhostuser

import "errors"

// ACCESS_PLATFORM is offered because QEMU refuses iommu_platform=on without it, and
// confidential guests always have that. QEMU accepts the bit on our behalf, and passes
// it on only if a virtual IOMMU translates the disk's addresses. We cannot follow that
// translation, and untranslated they would name the wrong pages.

const problemIOMMU = "refusing this VM: its disk is behind a virtual IOMMU, whose addresses this program cannot translate: " +
	"restart the VM without iommu_platform=on on the disk (libvirt: iommu='on'), or without the IOMMU"

// refuseIOMMU handles any sign of a virtual IOMMU. No ring starts afterwards.
func (s *session) refuseIOMMU() error {
	if s.running > 0 {
		return errors.New("running rings cannot move behind a virtual IOMMU: turn off iommu_platform")
	}
	s.refused = true
	s.complain(problemIOMMU)
	return errRefused
}

// iotlbMessage drops a translation. It is acknowledged, because QEMU 10 would
// otherwise hang up and try again without end.
func (s *session) iotlbMessage(*message) error {
	if err := s.refuseIOMMU(); !errors.Is(err, errRefused) {
		return err
	}
	return nil
}
