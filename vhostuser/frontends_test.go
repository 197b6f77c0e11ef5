package vhostuser

import (
	"bytes"
	"errors"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
)

// script plays a front end word by word. It borrows memory and a ring from a VM.
type script struct {
	t          *testing.T
	vm         *frontend.VM
	conn       *frontend.Conn
	kick, call int
	features   uint64
	protocol   uint64
	inflight   frontend.Message
	base       uint32
	log        int
}

func newScript(t *testing.T, b *backend) *script {
	vm := b.dial(frontend.Options{Stopped: true, Memory: frontend.MemoryOptions{Regions: 2}})
	vm.Disconnect()
	s := &script{t: t, vm: vm, kick: newEvent(t, 0), call: newEvent(t, 0), features: vm.Features()}
	s.connect(b)
	return s
}

func (s *script) connect(b *backend) {
	conn, err := frontend.DialConn(b.path)
	must(s.t, err)
	s.t.Cleanup(func() { _ = conn.Close() })
	s.conn = conn
}

func hostAddr(b frontend.Buffer) uint64 { return uint64(reflect.ValueOf(b.Data).Pointer()) }

func (s *script) get(t frontend.MessageType, payload []byte) frontend.Message {
	flags := uint32(0)
	if s.conn.ReplyAck { // as libblkio does, and it expects one reply
		flags = frontend.FlagNeedReply
	}
	must(s.t, s.conn.Send(frontend.Message{Type: t, Flags: flags, Payload: payload}))
	reply, err := s.conn.Receive()
	if must(s.t, err); reply.Type != t || reply.Flags != 5 {
		s.t.Fatalf("%v is answered by %+v", t, reply)
	}
	return reply
}

func (s *script) play(words string) {
	s.t.Helper()
	p, regions := frontend.Payload, s.vm.Memory().Regions()
	set := func(t frontend.MessageType, payload []byte, fds ...int) { must(s.t, s.conn.Set(t, payload, fds...)) }
	config := func(size int) {
		reply := s.get(frontend.GetConfig, p(uint32(0), uint32(size), uint32(0), make([]byte, size)))
		if len(reply.Payload) != 12+size || wire.Uint64(reply.Payload[12:]) != s.vm.Config().Size/512 {
			s.t.Fatalf("%d bytes of configuration: %v", size, reply.Payload)
		}
	}
	desc, avail, used := s.vm.Queue(0).Areas()
	steps := map[string]func(){
		"features?": func() { s.get(frontend.GetFeatures, nil) },
		"protocol?": func() { s.get(frontend.GetProtocolFeatures, nil) },
		"queues?":   func() { s.get(frontend.GetQueueNum, nil) },
		"slots?":    func() { s.get(frontend.GetMaxMemSlots, nil) },
		"config36?": func() { config(36) },
		"config48?": func() { config(48) },
		"config57?": func() { config(57) },
		"config60?": func() { config(60) },
		"base?":     func() { s.base = wire.Uint32(s.get(frontend.GetVringBase, p(uint64(0))).Payload[4:]) },
		"inflight?": func() {
			s.inflight = s.get(frontend.GetInflightFD, p(uint64(0), uint64(0), uint16(1), uint16(128), uint32(0)))
			s.t.Cleanup(func() { _ = unix.Close(s.inflight.FDs[0]) })
		},
		"ack":      func() { s.conn.ReplyAck = true },
		"owner":    func() { set(frontend.SetOwner, nil) },
		"disown":   func() { set(frontend.ResetOwner, nil) },
		"features": func() { set(frontend.SetFeatures, p(s.features)) },
		"protocol": func() { set(frontend.SetProtocolFeatures, p(s.protocol)) },
		"inflight": func() { set(frontend.SetInflightFD, s.inflight.Payload, s.inflight.FDs...) },
		"num":      func() { set(frontend.SetVringNum, p(uint32(0), uint32(128))) },
		"base":     func() { set(frontend.SetVringBase, p(uint32(0), s.base)) },
		"addr": func() {
			set(frontend.SetVringAddr, p(uint64(0), hostAddr(desc), hostAddr(used), hostAddr(avail), uint64(0)))
		},
		"kick":      func() { set(frontend.SetVringKick, p(uint64(0)), s.kick) },
		"call":      func() { set(frontend.SetVringCall, p(uint64(0)), s.call) },
		"nocall":    func() { set(frontend.SetVringCall, p(uint64(ringNoFD))) },
		"enable":    func() { set(frontend.SetVringEnable, p(uint32(0), uint32(1))) },
		"disable":   func() { set(frontend.SetVringEnable, p(uint32(0), uint32(0))) },
		"enable3":   func() { set(frontend.SetVringEnable, p(uint32(3), uint32(1))) },
		"writeback": func() { set(frontend.SetConfig, p(uint32(32), uint32(1), uint32(0), uint8(0))) },
		"table": func() {
			set(frontend.SetMemTable, p(uint64(2), regions[0].Describe(), regions[1].Describe()), regions[0].FD, regions[1].FD)
		},
		"add": func() {
			for _, r := range regions {
				set(frontend.AddMemReg, p(uint64(0), r.Describe()), r.FD)
			}
		},
		"plug": func() {
			dimm, err := s.vm.Plug(1 << 20)
			must(s.t, err)
			set(frontend.AddMemReg, p(uint64(0), dimm.Describe()), dimm.FD)
		},
		"log": func() {
			fd, err := unix.MemfdCreate("log", unix.MFD_CLOEXEC)
			must(s.t, errors.Join(err, unix.Ftruncate(fd, 1<<20)))
			s.t.Cleanup(func() { _ = unix.Close(fd) })
			_, err = s.conn.Call(frontend.SetLogBase, p(uint64(1<<20), uint64(0)), fd)
			must(s.t, err)
			s.log = fd
		},
		"save": func() { s.wantTransfer(transferSave, "", 0) },
		"load": func() { s.wantTransfer(transferLoad, "", 0) },
		"post": func() { post(s.t, s.vm, 0, read, 0); eventFD(s.kick).signal() },
		"idle": func() {
			before := s.vm.Queue(0).UsedIndex()
			if s.get(frontend.GetFeatures, nil); s.vm.Queue(0).Wait(aWhile) || s.vm.Queue(0).UsedIndex() != before {
				s.t.Fatal("a ring that should be idle was served")
			}
		},
		"done": func() {
			q, done := s.vm.Queue(0), make([]*frontend.Request, 1)
			eventually(s.t, "a completion", func() bool {
				n, err := q.Poll(done)
				must(s.t, err)
				return n == 1
			})
			must(s.t, done[0].Err())
		},
		"interrupt": func() { eventually(s.t, "an interrupt", func() bool { return eventFD(s.call).take() > 0 }) },
	}
	for word := range strings.FieldsSeq(words) {
		steps[word]()
	}
}

const (
	qemuRealize = "features? protocol? protocol queues? slots? owner features? call "
	qemuStart   = "features inflight call features add num base addr kick enable enable3 "
	qemuResume  = "features inflight call features num base addr kick enable enable3 "
	qemuStop    = "disable base? "
)

func TestEachFrontEndsOrderOfMessages(t *testing.T) {
	const all = protocolFeatures
	for name, c := range map[string]struct {
		protocol, without uint64
		words             string
	}{
		"QEMU":                 {all, 0, qemuRealize + "config57? config48? config36? inflight? " + qemuStart + "post done interrupt writeback " + qemuStop + "post idle " + qemuResume + "done"},
		"QEMU, kick too soon":  {all, 0, qemuRealize + "inflight? features inflight add num base addr kick post idle enable done disable features? post idle enable done"},
		"QEMU, call replaced":  {all, 0, qemuRealize + "inflight? " + qemuStart + "interrupt nocall post done call interrupt kick post done"},
		"QEMU 7.2 before boot": {0, 0, "inflight? " + qemuStart + "post done"},
		"libblkio": {protocolReplyAck | protocolConfig | protocolMemSlots, 0,
			"owner features? features protocol? protocol ack slots? config60? add num base addr kick call enable post done interrupt"},
		"libblkio, memory last": {protocolReplyAck | protocolConfig | protocolMemSlots, 0,
			"owner features? features protocol? protocol ack num base addr kick call enable post add done"},
		"cloud-hypervisor": {all &^ protocolBackendReq, 0,
			"owner features? protocol? protocol ack queues? config60? base features table inflight? inflight num addr base call kick enable post done disable post idle enable done"},
		"Firecracker": {protocolConfig, frontend.FeatureBlockSize | frontend.FeatureSegMax | frontend.FeatureFlush,
			"owner features? protocol? protocol config60? features table num addr base call kick enable post done interrupt"},
		"no protocol features": {0, frontend.FeatureProtocol, "owner features? features table num base addr call kick post done disown features? post idle kick done"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScript(t, serve(t, Options{}))
			s.protocol, s.features = c.protocol, s.features&^c.without
			s.play(c.words)
		})
	}
}

// cloud-hypervisor sends the available index as the base, which would lose every
// request that was open.
func TestRecoveryOverridesTheBase(t *testing.T) {
	b := serve(t, Options{StopTimeout: soon})
	s := newScript(t, b)
	s.protocol = protocolFeatures
	b.disk.holdAll()
	s.play(qemuRealize + "inflight? " + qemuStart + "post post")
	b.disk.waitOpen(2)
	s.connect(b.successor(nil))
	s.base = 3
	s.play("post " + qemuRealize + qemuStart + "done done done interrupt")
}

func TestQEMU7SkipsTheHandshakeAndTheMemorySlots(t *testing.T) {
	b := serve(t, Options{})
	s := newScript(t, b)
	s.protocol = protocolFeatures
	s.play(qemuRealize + "inflight? " + qemuStart + "post done " + qemuStop)
	b = b.successor(nil)
	s.connect(b)
	s.play(qemuResume + "post done " + qemuStop)

	// From now on it overlooks restarts while it runs, too, until the next pause.
	s.play(qemuResume + "post done")
	b = b.successor(nil)
	s.connect(b)
	s.play("post disable")
	if reply := s.get(frontend.GetVringBase, frontend.Payload(uint64(0))); len(reply.Payload) != 0 {
		t.Errorf("made up the base %v", reply.Payload)
	}
	s.play(qemuResume + "done " + qemuStop)

	// If the files cannot be had, the operator is told what to do.
	area, err := unix.Mmap(s.inflight.FDs[0], 0, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	must(t, err)
	b = b.successor(nil)
	copy(area[256+40:], bytes.Repeat([]byte{0xff}, 8)) // the first region's inode
	must(t, unix.Munmap(area))
	s.connect(b)
	s.play(qemuResume)
	b.waitLog("--no-memory-slots")
}

func TestOnlyFilesThatThePeerCouldSendAreReopened(t *testing.T) {
	self := unix.Ucred{Pid: int32(unix.Getpid()), Uid: uint32(unix.Getuid())}
	path := t.TempDir() + "/file"
	fd, err := unix.Open(path, unix.O_CREAT|unix.O_RDONLY|unix.O_CLOEXEC, 0o600)
	must(t, err)
	defer unix.Close(fd)
	if _, err := openPeerFile(self, fileID(fd)); err == nil {
		t.Error("a file that the peer can only read was opened for writing")
	}
	writable, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0)
	must(t, err)
	defer unix.Close(writable)
	if _, err := openPeerFile(unix.Ucred{Pid: self.Pid, Uid: self.Uid + 1}, fileID(fd)); err == nil {
		t.Error("another user's file was opened")
	}
	resubmit, err := openPeerFile(self, fileID(fd))
	must(t, errors.Join(err, unix.Close(resubmit)))
}

func TestUnsharedMemoryIsExplained(t *testing.T) {
	for name, words := range map[string]string{
		"none was sent": "features num base addr kick enable",
		"it is private": "features add num base addr kick enable",
	} {
		t.Run(name, func(t *testing.T) {
			b := serve(t, Options{})
			s := newScript(t, b)
			s.play(qemuRealize + words)
			eventually(t, "the cure", func() bool { eventFD(s.kick).signal(); return b.logged("share=on") > 0 })
		})
	}
}

func TestQEMUsOwnKicksAreNoSignOfUnsharedMemory(t *testing.T) {
	b := serve(t, Options{})
	s := newScript(t, b)
	s.play(qemuRealize + "ack features add num base addr kick")
	eventFD(s.kick).signal()
	eventFD(s.kick).signal()
	if s.play("enable idle"); b.logged("share=on") != 0 {
		t.Error("shared memory is taken for private")
	}
	eventFD(s.kick).signal()
	b.waitLog("share=on")
}
