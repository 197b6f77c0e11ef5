package nvme

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

const (
	// A VM is frozen while Start and Stop wait. The claim loop goes on after these.
	startPatience = 2 * time.Second
	stopPatience  = 5 * time.Second

	// mostProcesses bounds the list of those whose keys may be left on the target.
	mostProcesses = 16
)

// ownership is what the host knows of its right to write. It is guarded by Host.mu.
// The methods in this file say what the VM needs, and the [claimLoop] brings it about.
type ownership struct {
	claim claim

	attached bool
	client   block.Client
	// unknownClient is set for a program that does not call Attach.
	unknownClient bool
	attachments   uint64
	running       bool // the VM needs the volume
	restarting    bool // it still does, but from the next process
	hungUp        bool
	stays         bool // a VM has the disk, and expects it from the next process too

	// requested counts changes of the above and of the host ID. The claim loop sets
	// answered to it when it has done what it can for now.
	requested, answered uint64

	held bool
	// A controller that was just connected or checked may lead to a target that has
	// forgotten the reservation. It gets the next check's number, and carries I/O once
	// a report that was read after that has shown the reservation to be ours.
	checks, checked uint64
	confirmed       instant // when a report last showed us as the holder

	other   string // the other party, in words
	problem string // why a VM that runs would have to wait
}

// claim is the part of ownership that the record keeps.
type claim struct {
	State claimState `json:"state,omitempty"`
	// VM is the last that attached and could write. See [token].
	VM vmID `json:"vm,omitempty"`
	// Migrated is set while a VM waits that has used the volume on another host.
	Migrated bool `json:"migrated,omitempty"`
	// Key is the registrant that the VM writes as. Whoever else takes the volume
	// removes that first, so while it is there, nobody else has written.
	Key        registrantID `json:"registrant,string,omitempty"`
	Persistent bool         `json:"persistent,omitempty"` // the target keeps it through a reboot
	// Reset is set while Key stands in for one that the target has forgotten. It proves
	// nothing yet: it may leave waiting only after another VM has come and gone.
	Reset bool `json:"reset,omitempty"`
	// TookOver is set if the VM took the volume from a sidecar that did not answer.
	TookOver bool `json:"took_over,omitempty"`
	// Taker is who took the volume. If that was a "volume take" that stopped the VM's
	// writes, Grant is its key, so that it does not also let them go on.
	Taker string `json:"taker,omitempty"`
	Grant key    `json:"grant,string,omitempty"`
	// Processes have served this disk. All but the present one have ended.
	Processes []processID `json:"processes,omitempty"`
}

// claimState is the VM's relation to the volume. It is empty without a VM.
type claimState string

const (
	claimWaiting claimState = "waiting" // it has not read or written here yet
	claimResumed claimState = "resumed" // it has, through a process that left no claim
	claimOwned   claimState = "owned"
	claimLost    claimState = "lost" // somebody else may have written since it did
)

// restart returns the claim of a VM that has nothing to show.
func (c claim) restart(state claimState) claim {
	return claim{State: state, VM: c.VM, Processes: c.Processes}
}

func (c *claim) addProcess(p processID) {
	others := slices.DeleteFunc(slices.Clone(c.Processes), func(other processID) bool { return other == p })
	c.Processes = append(others[max(len(others)+1-mostProcesses, 0):], p)
}

// includes tells whether a process is this one or a predecessor.
func (c claim) includes(p processID) bool {
	return slices.Contains(c.Processes, p) || c.Key != 0 && c.Key.process() == p
}

// exclusive tells whether writing takes ownership. It needs h.mu.
func (h *Host) exclusive() bool {
	return h.mayReserve() && !h.info.ReadOnly && !h.own.client.ReadOnly
}

// admitsIO tells whether a controller may carry the VM's requests. Reads wait too,
// since a VM that had read another's data would later write on the strength of it.
// It needs h.mu.
func (h *Host) admitsIO(c *controller) bool {
	o := &h.own
	return !o.hungUp && (!o.running || !h.exclusive() || o.held && (!h.reserving || c.check <= o.checked))
}

// checkReservation keeps I/O off a controller until the report has been read again.
// It needs h.mu.
func (h *Host) checkReservation(c *controller) {
	h.own.checks++
	c.check = h.own.checks
}

// unconfirmed tells whether, under a shared host ID, the last report is too old to write
// on. Another machine with that ID may be taking over, and the target would still accept
// our writes. It needs h.mu.
func (h *Host) unconfirmed() bool {
	return h.hostIDMode == sharedID && h.reserving && h.own.held && h.sys.Now() > h.own.confirmed+challengeTime/2
}

// request changes what the VM needs, and returns the change's number.
func (h *Host) request(change func(*ownership)) (number uint64) {
	h.change(func() {
		change(&h.own)
		h.own.held = h.own.held && h.own.running
		h.own.requested++
		number = h.own.requested
	})
	return number
}

func (h *Host) awaitAnswer(number uint64, deadline instant) {
	_ = h.waitFor(context.Background(), func() instant { return min(deadline, when(h.own.answered >= number)) })
}

// Attach implements [block.Exclusive].
func (h *Host) Attach(c block.Client) { h.request(func(*ownership) { h.attach(c) }) }

// attach needs h.mu.
func (h *Host) attach(c block.Client) {
	o := &h.own
	o.attached, o.client, o.unknownClient, o.restarting, o.hungUp = true, c, false, false, false
	o.attachments++
	o.stays, h.recallable, h.recordStale = true, storedDisk{}, true
	if !h.exclusive() {
		if o.claim = o.claim.restart(""); h.SingleWriter == SingleWriterOff && !c.ReadOnly && !h.info.ReadOnly {
			o.claim.VM = token(c.Token).vm() // it may stay when the setting changes
		}
		return
	}
	o.claim = o.claim.passTo(c, processID(h.run))
	o.claim.addProcess(processID(h.run))
	h.giveToken()
}

// attachUnknown stands in for a missing call of Attach. It needs h.mu.
func (h *Host) attachUnknown() {
	if !h.own.attached {
		h.attach(block.Client{})
		h.own.unknownClient, h.own.stays = true, false
	}
}

// Detach implements [block.Exclusive].
func (h *Host) Detach(restarting bool) {
	h.request(func(o *ownership) {
		if !o.attached {
			return
		}
		o.attached, o.restarting, o.stays, h.recordStale = false, restarting && o.running, restarting, true
		if !restarting {
			o.claim, o.other, o.problem = o.claim.restart(""), "", ""
		}
	})
	if err := h.saveClaim(); err != nil {
		h.Logger.Warn("the record still names the VM that has left", zap.Error(err))
	}
}

// demand asks for the volume. A program that never calls Attach or Start gets here
// with its first write.
func (h *Host) demand() (number uint64) {
	return h.request(func(o *ownership) {
		h.attachUnknown()
		o.running, h.handOverFlush = true, h.Writeback && !h.ReadOnly
	})
}

// Start implements [block.Starter]. From here on a crash may leave writes open.
func (h *Host) Start() error {
	if err := h.checkMarkUnowned(); err != nil {
		return err
	}
	if err := h.save(func() { h.inUse = true }); err != nil {
		return err
	}
	h.awaitAnswer(h.demand(), h.sys.Now()+startPatience)
	return nil
}

// Stop implements [block.Starter].
func (h *Host) Stop() {
	h.flushCaches(context.Background(), h.sys.Now()+stopPatience)
	number := h.request(func(o *ownership) {
		o.running = false
		if o.unknownClient {
			// Nothing will tell a pause from a VM that has left.
			o.attached, o.claim = false, o.claim.restart("")
		}
		h.hurryDrain()
	})
	if err := h.save(func() { h.inUse = false }); err != nil {
		h.Logger.Warn("the next process will take this one for crashed", zap.Error(err))
	}
	h.awaitAnswer(number, h.sys.Now()+stopPatience)
}

// Confirm waits until a fresh look at the lock and the reservation shows that the running
// VM has the volume, unless that is read-only. If ctx ends first, the error says what is in the way.
func (h *Host) Confirm(ctx context.Context) error {
	var check uint64
	h.change(func() { h.own.checks++; check = h.own.checks })
	var problem string
	err := h.waitFor(ctx, func() instant {
		problem = h.own.problem
		return when(h.info.ReadOnly || h.own.held && h.own.checked >= check)
	})
	if err != nil {
		return errors.New(cmp.Or(problem, "the target does not confirm who has the volume; check the disk's paths"))
	}
	return nil
}

// Rival describes the writer for which a VM or a job is waiting. It is empty if there is none.
func (h *Host) Rival() string {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.own.held {
		return ""
	}
	return h.own.other
}

// leave is the part of Close that needs the paths.
func (h *Host) leave() {
	h.Announce(false, false)
	h.Detach(false)
	var involved bool
	number := h.request(func(o *ownership) { o.running, involved = false, o.attachments > 0 })
	if involved {
		h.awaitAnswer(number, h.sys.Now()+stopPatience)
	}
}

// noteHangUp ends the I/O of a VM whose front end has gone.
func (h *Host) noteHangUp() { h.change(func() { h.own.hungUp = h.own.attached }) }
