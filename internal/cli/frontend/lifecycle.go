package frontend

import (
	"errors"
	"fmt"
	"slices"
	"time"
)

// redialInterval is the pause between attempts to reconnect.
const redialInterval = 2 * time.Millisecond

// Start starts the rings, as when the guest boots or resumes.
func (vm *VM) Start() error {
	vm.mu.Lock()
	defer vm.mu.Unlock()
	return vm.start(true)
}

func (vm *VM) start(kick bool) error {
	vm.running = true
	s := script{conn: vm.Conn()}
	s.set(SetFeatures, vm.featurePayload())
	if vm.protocol&ProtocolInflight != 0 {
		s.do(vm.sendInflight)
	}
	for _, q := range vm.queues {
		drainEvent(q.errFD)
		s.set(SetVringCall, Payload(uint64(q.index)), q.callFD)
	}
	s.set(SetFeatures, vm.featurePayload())
	s.do(vm.sendMemory)
	for _, q := range vm.queues {
		s.set(SetVringNum, q.state(uint32(len(q.desc))))
		s.set(SetVringBase, q.state(uint32(q.base)))
		s.set(SetVringAddr, q.addresses(vm.log != nil))
		if !kick {
			drainEvent(q.kickFD)
		}
		s.set(SetVringKick, Payload(uint64(q.index)), q.kickFD)
	}
	if vm.log != nil {
		s.do(vm.sendLog)
	}
	for _, q := range vm.queues {
		s.set(SetVringEnable, q.state(1))
	}
	s.get(GetFeatures) // without acknowledgements, the only sign that all arrived
	for _, q := range vm.queues {
		if kick {
			q.Notify()
		}
	}
	return s.err
}

func (vm *VM) featurePayload() []byte {
	if vm.log != nil {
		return Payload(vm.features | FeatureLogAll)
	}
	return Payload(vm.features)
}

func (q *Queue) state(value uint32) []byte { return Payload(uint32(q.index), value) }

func (q *Queue) addresses(logged bool) []byte {
	flags := uint32(0)
	if logged {
		flags = 1
	}
	return Payload(uint32(q.index), flags, q.descArea.hostAddr(), q.usedArea.hostAddr(), q.availArea.hostAddr(), q.usedArea.Addr)
}

// Stop stops the rings, as when the VM pauses. Requests that the backend has not
// fetched stay in them.
func (vm *VM) Stop() error {
	vm.mu.Lock()
	defer vm.mu.Unlock()
	return vm.stop()
}

func (vm *VM) stop() error {
	if !vm.running {
		return nil
	}
	vm.running = false
	s := script{conn: vm.Conn()}
	for _, q := range vm.queues {
		s.set(SetVringEnable, q.state(0))
	}
	for _, q := range vm.queues {
		s.do(func() error {
			state, err := s.conn.number(Message{Type: GetVringBase, Payload: q.state(0)})
			q.base = uint16(state >> 32)
			return err
		})
		if s.err != nil {
			q.base = q.UsedIndex()
		}
	}
	return s.err
}

// Base is the index of the next request to fetch, as of the last Stop.
func (q *Queue) Base() uint16 {
	q.vm.mu.Lock()
	defer q.vm.mu.Unlock()
	return q.base
}

// Reset stops and empties the rings and drops the inflight area, as a reboot
// does. No queue may be in use. Start brings the disk back.
func (vm *VM) Reset() error {
	vm.mu.Lock()
	defer vm.mu.Unlock()
	err := vm.stop()
	vm.dropInflight()
	for _, q := range vm.queues {
		q.reset(0)
	}
	return err
}

// Disconnect hangs up without stopping the rings.
func (vm *VM) Disconnect() {
	vm.mu.Lock()
	defer vm.mu.Unlock()
	vm.disconnect()
}

func (vm *VM) disconnect() {
	_ = vm.Conn().Close()
	if vm.channel != nil {
		_ = vm.channel.Close()
		vm.channel = nil
	}
}

// Reconnect waits for a backend at the same path, and hands it the rings and the
// inflight area as they are. It tries until the time limit if the backend is
// absent or hangs up.
func (vm *VM) Reconnect() error {
	vm.mu.Lock()
	defer vm.mu.Unlock()
	for deadline := time.Now().Add(vm.options.Timeout); ; time.Sleep(redialInterval) {
		dialed, err := vm.reconnect()
		if err == nil || dialed && !errors.Is(err, ErrDisconnected) || vm.closed.Load() || time.Now().After(deadline) {
			return err
		}
	}
}

func (vm *VM) reconnect() (dialed bool, err error) {
	vm.disconnect()
	conn, err := DialConn(vm.path)
	if err != nil {
		return false, err
	}
	if err = vm.realize(conn); err == nil && vm.running {
		// QEMU knows no better than the used index, and does not kick. That
		// leaves it all to a backend that keeps an inflight area.
		for _, q := range vm.queues {
			q.base = q.UsedIndex()
		}
		err = vm.start(vm.protocol&ProtocolInflight == 0)
	}
	if err != nil {
		vm.disconnect()
		return true, err
	}
	vm.reconnects.Add(1)
	return true, nil
}

// Reconnects counts the connections after the first whose set-up was finished.
func (vm *VM) Reconnects() uint64 { return vm.reconnects.Load() }

func (vm *VM) stayConnected() {
	for !vm.closed.Load() {
		if !vm.Conn().WaitHangUp(time.Second) {
			continue
		}
		vm.mu.Lock()
		if !vm.closed.Load() && !vm.Connected() {
			if dialed, err := vm.reconnect(); err == nil {
				vm.lastFailure.Store(nil)
			} else if dialed {
				vm.lastFailure.Store(&err)
			}
		}
		vm.mu.Unlock()
		time.Sleep(redialInterval)
	}
}

// MoveTo stops the rings and starts them on another backend, as at the end of a
// migration. The inflight area and the dirty log stay behind.
func (vm *VM) MoveTo(path string) error {
	vm.mu.Lock()
	defer vm.mu.Unlock()
	conn, err := DialConn(path)
	if err != nil {
		return err
	}
	if err := vm.stop(); err != nil {
		_ = conn.Close()
		return err
	}
	vm.disconnect()
	vm.dropInflight()
	vm.log.close()
	vm.path, vm.log = path, nil
	if err := vm.realize(conn); err != nil {
		return err
	}
	return vm.start(true)
}

// Plug adds a region above the others, as a DIMM does.
func (vm *VM) Plug(size uint64) (*Region, error) {
	vm.mu.Lock()
	defer vm.mu.Unlock()
	r, err := vm.memory.plug(size)
	if err != nil || !vm.running {
		return r, err
	}
	if err := vm.sendMemory(); err != nil {
		vm.memory.unplug(r)
		return nil, err
	}
	return r, nil
}

// Unplug takes a region away from the backend. We can still read it.
func (vm *VM) Unplug(r *Region) error {
	vm.mu.Lock()
	defer vm.mu.Unlock()
	vm.memory.unplug(r)
	if !vm.running {
		return nil
	}
	return vm.sendMemory()
}

// SendMemory sends the table again, or with slots what has changed.
func (vm *VM) SendMemory() error {
	vm.mu.Lock()
	defer vm.mu.Unlock()
	return vm.sendMemory()
}

func (vm *VM) sendMemory() error {
	regions := vm.memory.Regions()
	if uint64(len(regions)) > vm.slots {
		return fmt.Errorf("the backend takes at most %d memory regions: use no more", vm.slots)
	}
	s := script{conn: vm.Conn()}
	if vm.protocol&ProtocolMemSlots == 0 {
		table, fds := Payload(uint64(len(regions))), []int(nil)
		for _, r := range regions {
			table, fds = append(table, r.Describe()...), append(fds, r.FD)
		}
		s.set(SetMemTable, table, fds...)
		return s.err
	}
	for _, r := range vm.sent {
		if !slices.Contains(regions, r) {
			gone := Region{Buffer: r.Buffer} // QEMU leaves out the file offset
			s.set(RemMemReg, Payload(uint64(0), gone.Describe()))
		}
	}
	for _, r := range regions {
		if !slices.Contains(vm.sent, r) {
			s.set(AddMemReg, Payload(uint64(0), r.Describe()), r.FD)
		}
	}
	if s.err == nil {
		vm.sent = regions
	}
	return s.err
}
