package vhostuser

import (
	"errors"
	"fmt"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/virtio/virtq"
)

// inflight is the session's inflight area, if it has one.
type inflight struct {
	file *guestmem.Region
	area *virtq.Area

	lastRun    uint64       // that used the area before us, until it is recovered
	lastToken  uint64       // that the area had then
	unreplayed map[int]bool // the rings that it left running
}

// errRefused is the result of a message after which the VM gets no service. It
// stays attached: hanging up in the middle of a start would make QEMU 7.2 deaf to
// the right process, too.
var errRefused = errors.New("the VM is refused")

func (s *session) getInflightFD(m *message) error {
	var r inflightRange
	if err := m.decode(&r); err != nil {
		return err
	}
	if r.Queues == 0 || r.Queues > maxRings || r.RingSize == 0 || r.RingSize > virtq.MaxSize {
		return fmt.Errorf("%d rings of %d entries are impossible", r.Queues, r.RingSize)
	}
	r.Size, r.Offset = virtq.AreaSize(r.Queues, r.RingSize), 0
	fd, err := unix.MemfdCreate("vhost-blk-inflight", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return fmt.Errorf("create the inflight area: %w", err)
	}
	m.replyFDs = []int{fd}
	if err := unix.Ftruncate(fd, int64(r.Size)); err != nil {
		return fmt.Errorf("size the inflight area: %w", err)
	}
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL); err != nil {
		return fmt.Errorf("seal the inflight area: %w", err)
	}
	return m.answer(r, make([]byte, len(m.payload)))
}

func (s *session) setInflightFD(m *message) error {
	var r inflightRange
	if err := m.decode(&r); err != nil {
		return err
	}
	fd, err := m.fd()
	switch {
	case err != nil:
		return err
	case s.running > 0 || s.anyHeld():
		return errors.New("rings are running")
	case s.refused:
		return errRefused // the guest's reboot does not make it the right disk
	}
	file, err := guestmem.NewRegion(fd, guestmem.Layout{Offset: r.Offset, Size: r.Size})
	if err != nil {
		return fmt.Errorf("inflight area: %w", err)
	}
	s.inflight.disown()
	s.attachment.token.moveTo(nil)
	s.inflight.close()
	s.inflight.file = file

	var saved []virtq.SavedRegion
	var refusal error
	err = guestmem.Guard(func() {
		if refusal = s.inflight.open(s.server.dev, r); refusal == nil {
			saved = s.inflight.area.Memory()
		}
	})
	if err != nil || refusal != nil {
		s.inflight.close()
	}
	if refusal != nil {
		s.refused = true
		s.complain("refusing this VM: " + refusal.Error())
		return errRefused
	}
	if err != nil {
		return err
	}
	s.attachment.noteArea(&s.inflight)
	if !s.greeted && len(s.mem.Regions()) == 0 && len(saved) > 0 && !s.server.options.NoMemorySlots {
		if err := s.reclaimMemory(saved); err != nil {
			// The list stays for a process with more rights.
			s.log.Debug("cannot reopen the VM's memory", zap.Error(err))
		}
		return nil
	}
	s.inflight.saveMemory(s.mem)
	return nil
}

// open checks the area, and reads what the last process left.
func (f *inflight) open(dev block.Device, r inflightRange) (err error) {
	if f.area, err = virtq.OpenArea(f.file.Bytes(), dev.Info().Identity, r.Queues, r.RingSize); err != nil {
		return err
	}
	f.unreplayed = map[int]bool{}
	for i := range f.area.Queues() {
		if record := f.area.Record(i); record.Running() {
			f.unreplayed[i] = true
		}
	}
	f.lastRun, f.lastToken = f.area.Run(), f.area.Token()
	return nil
}

// claim puts our name on the area, before we take or put back a request. Until
// then it names the last process that did, however many only held its rings.
func (f *inflight) claim(dev block.Device) {
	var run uint64
	if fencer, ok := dev.(block.Fencer); ok {
		run = fencer.Run()
	}
	if f.area != nil {
		_ = guestmem.Guard(func() { f.area.SwapRun(run) })
	}
}

// record returns the place where a ring keeps track of its requests.
func (f *inflight) record(index int) (virtq.Record, error) {
	if f.area == nil {
		return virtq.Record{}, nil
	}
	if index >= f.area.Queues() {
		return virtq.Record{}, fmt.Errorf("the inflight area has room for %d rings", f.area.Queues())
	}
	return f.area.Record(index), nil
}

// replayed notes that the device has all that the last run left open on a ring.
func (f *inflight) replayed(dev block.Device, index int) {
	delete(f.unreplayed, index)
	if fencer, ok := dev.(block.Fencer); ok && f.lastRun != 0 && len(f.unreplayed) == 0 {
		fencer.Recovered(f.lastRun)
		f.lastRun = 0
	}
}

func (f *inflight) saveMemory(mem *guestmem.Map) {
	if f.area != nil {
		_ = guestmem.Guard(func() { f.area.SaveMemory(mem.Regions()) })
	}
}

// disown takes our name off the area, because this process goes on to requests
// that the area will not list.
func (f *inflight) disown() {
	if f.area != nil {
		_ = guestmem.Guard(func() { f.area.SwapRun(0) })
	}
}

func (f *inflight) close() {
	if f.file != nil {
		_ = f.file.Close()
	}
	*f = inflight{}
}
