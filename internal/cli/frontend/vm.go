// Package frontend is a vhost-user client that plays a VM with one virtio-blk
// disk, for benchmarks and tests. It works with any backend.
//
// It has two layers, and a test may reach below any of them:
//
//   - [Conn] carries messages, well-formed or not.
//   - [VM] plays QEMU, in QEMU's order of messages, and each [Queue] plays the
//     guest's driver. As in a real VM, the two run independently: a queue keeps
//     its requests while the VM stops, starts or reconnects.
package frontend

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/bits"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Options shape a VM. The zero value is a small one, with QEMU's defaults.
type Options struct {
	Queues      int // 1 by default
	QueueSize   int // a power of two; 128 by default
	MaxSegments int // the most buffers in an indirect request; 126 by default

	// Memory is 64 MiB by default, and more with many queues.
	Memory MemoryOptions
	// MemSlots sends memory region by region, not as a table. That happens
	// anyway when a table would be too long.
	MemSlots bool

	// Without and WithoutProtocol are features to decline.
	Without, WithoutProtocol uint64
	// StartIndex is where the rings' indices begin, as after a migration.
	StartIndex uint16

	// Stopped leaves the rings stopped, as before the guest boots.
	Stopped bool
	// Reconnect makes the VM reconnect whenever the backend hangs up.
	Reconnect bool
	// Timeout limits each wait for the backend. It is a minute by default.
	Timeout time.Duration
}

func (o Options) withDefaults() Options {
	o.Queues = cmp.Or(o.Queues, 1)
	o.QueueSize = cmp.Or(o.QueueSize, 128)
	o.MaxSegments = cmp.Or(o.MaxSegments, 126)
	o.Timeout = cmp.Or(o.Timeout, defaultTimeout)
	o.MemSlots = o.MemSlots || o.Memory.Regions > MaxTableRegions
	if !o.MemSlots {
		o.WithoutProtocol |= ProtocolMemSlots
	}
	if o.Memory.Size == 0 {
		o.Memory.Size = 64<<20 + uint64((o.Queues-1)*queueMemory(o))
	}
	return o
}

// Overhead is the most guest memory that the rings and their headers take.
func (o Options) Overhead() uint64 {
	o = o.withDefaults()
	return uint64(o.Queues * queueMemory(o))
}

// VM is a front end with its memory and rings. Its methods are safe for
// concurrent use, except that those which do I/O use queue 0.
type VM struct {
	options  Options
	memory   *Memory
	queues   []*Queue
	features uint64
	scratch  Buffer // for ReadAt and its like

	conn          atomic.Pointer[Conn]
	config        atomic.Pointer[Config]
	configChanged chan struct{}
	reconnects    atomic.Uint64
	lastFailure   atomic.Pointer[error] // of an automatic reconnect
	closed        atomic.Bool
	goroutines    sync.WaitGroup

	mu       sync.Mutex // one conversation at a time
	path     string
	channel  *Conn // on which the backend speaks first
	offered  uint64
	protocol uint64
	slots    uint64
	sent     []*Region // the memory that this connection knows
	running  bool      // what the guest wants, connected or not
	inflight *sharedFile
	log      *sharedFile
}

// Dial connects to a backend and starts the rings.
func Dial(path string, o Options) (*VM, error) { return DialContext(context.Background(), path, o) }

// DialContext is Dial that gives up when ctx ends.
func DialContext(ctx context.Context, path string, o Options) (*VM, error) {
	conn, err := DialConn(path)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	return attach(conn, path, o)
}

// Attach is Dial for a socket that is connected already. It cannot reconnect.
func Attach(socket *net.UnixConn, o Options) (*VM, error) { return attach(NewConn(socket), "", o) }

func attach(conn *Conn, path string, o Options) (*VM, error) {
	vm := &VM{options: o.withDefaults(), path: path, configChanged: make(chan struct{}, 1)}
	vm.conn.Store(conn)
	if err := vm.boot(conn); err != nil {
		_ = vm.Close()
		return nil, err
	}
	if o.Reconnect {
		vm.goroutines.Go(vm.stayConnected)
	}
	return vm, nil
}

func (vm *VM) boot(conn *Conn) (err error) {
	o := vm.options
	if o.Queues < 1 || o.Queues > MaxQueues {
		return fmt.Errorf("%d queues: vhost-user allows 1 to %d", o.Queues, MaxQueues)
	}
	if o.QueueSize < 2 || o.QueueSize > MaxQueueSize || bits.OnesCount(uint(o.QueueSize)) != 1 {
		return fmt.Errorf("queue size %d: use a power of two from 2 to %d", o.QueueSize, MaxQueueSize)
	}
	if vm.memory, err = NewMemory(o.Memory); err != nil {
		return err
	}
	vm.mu.Lock()
	defer vm.mu.Unlock()
	if err := vm.realize(conn); err != nil {
		return err
	}
	if err := vm.readConfig(); err != nil || o.Stopped {
		return err
	}
	return vm.start(true)
}

// realize is the handshake with which QEMU opens every connection.
func (vm *VM) realize(conn *Conn) error {
	conn.Timeout = vm.options.Timeout
	vm.conn.Store(conn)
	vm.sent = nil

	s := script{conn: conn}
	offered := s.get(GetFeatures)
	s.do(func() error { return vm.acceptFeatures(offered) })
	vm.protocol = s.get(GetProtocolFeatures) & wantedProtocol &^ vm.options.WithoutProtocol
	s.set(SetProtocolFeatures, Payload(vm.protocol))
	conn.ReplyAck = vm.protocol&ProtocolReplyAck != 0
	queues := uint64(1)
	if vm.protocol&ProtocolMQ != 0 {
		queues = s.get(GetQueueNum)
	}
	vm.slots = MaxTableRegions
	if vm.protocol&ProtocolMemSlots != 0 {
		vm.slots = s.get(GetMaxMemSlots)
	}
	s.do(func() error { return vm.makeQueues(queues) })
	if vm.protocol&ProtocolBackendReq != 0 {
		s.do(func() error { return vm.openChannel(conn) })
	}
	s.set(SetOwner, nil)
	s.get(GetFeatures)
	for _, q := range vm.queues {
		s.set(SetVringCall, Payload(uint64(q.index)), q.callFD)
		s.set(SetVringErr, Payload(uint64(q.index)), q.errFD)
	}
	return s.err
}

func (vm *VM) acceptFeatures(offered uint64) error {
	vm.offered = offered
	if vm.features != 0 {
		if lost := vm.features &^ offered; lost != 0 {
			return fmt.Errorf("the backend no longer offers features %#x", lost)
		}
		return nil
	}
	if offered&FeatureProtocol == 0 {
		return errors.New("the backend offers no protocol features, so it is no vhost-user-blk backend: check the socket path")
	}
	vm.features = offered & wantedFeatures &^ vm.options.Without
	return nil
}

func (vm *VM) makeQueues(limit uint64) error {
	if uint64(vm.options.Queues) > limit {
		return fmt.Errorf("the backend serves at most %d queues: ask for no more, or raise its limit", limit)
	}
	for len(vm.queues) < vm.options.Queues {
		q, err := newQueue(vm, len(vm.queues))
		if err != nil {
			return err
		}
		vm.queues = append(vm.queues, q)
	}
	return nil
}

// openChannel gives the backend a socket on which to announce a new size.
func (vm *VM) openChannel(conn *Conn) error {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("create the backend channel: %w", err)
	}
	defer closeFDs(pair[1])
	file := os.NewFile(uintptr(pair[0]), "backend channel")
	socket, err := net.FileConn(file)
	_ = file.Close()
	if err != nil {
		return fmt.Errorf("create the backend channel: %w", err)
	}
	channel := NewConn(socket.(*net.UnixConn))
	vm.channel = channel
	vm.goroutines.Go(func() { vm.serveChannel(channel) })
	return conn.Set(SetBackendReqFD, nil, pair[1])
}

func (vm *VM) serveChannel(channel *Conn) {
	for {
		m, err := channel.Receive()
		if errors.Is(err, ErrTimeout) {
			continue
		} else if err != nil {
			return
		}
		closeFDs(m.FDs...)
		result := uint64(1)
		if m.Type == backendConfigChange && vm.refreshConfig() == nil {
			result = 0
		}
		if m.Flags&FlagNeedReply != 0 {
			_ = channel.Send(Message{Type: m.Type, Flags: FlagReply, Payload: Payload(result)})
		}
	}
}

// refreshConfig follows QEMU, which ignores a change while it is stopped.
func (vm *VM) refreshConfig() error {
	vm.mu.Lock()
	defer vm.mu.Unlock()
	if !vm.running {
		return nil
	}
	before := vm.Config()
	err := vm.readConfig()
	if vm.Config() != before {
		select {
		case vm.configChanged <- struct{}{}:
		default:
		}
	}
	return err
}

// ReadConfig asks the backend for the disk's description.
func (vm *VM) ReadConfig() (Config, error) {
	vm.mu.Lock()
	defer vm.mu.Unlock()
	err := vm.readConfig()
	return vm.Config(), err
}

func (vm *VM) readConfig() error {
	if vm.protocol&ProtocolConfig == 0 {
		return errors.New("the backend has no configuration space, so it is no vhost-user-blk backend: check the socket path")
	}
	request := Payload(uint32(0), uint32(configSize), uint32(0), make([]byte, configSize))
	reply, err := vm.Conn().Call(GetConfig, request)
	if err != nil {
		return err
	}
	if len(reply.Payload) != len(request) {
		return fmt.Errorf("%v: the reply has %d bytes, not %d", GetConfig, len(reply.Payload), len(request))
	}
	config := parseConfig(reply.Payload[len(request)-configSize:], vm.features)
	vm.config.Store(&config)
	return nil
}

// Config is the disk as the backend last described it.
func (vm *VM) Config() Config { return *vm.config.Load() }

// ConfigChanged yields a value after the backend has announced a new Config.
func (vm *VM) ConfigChanged() <-chan struct{} { return vm.configChanged }

// Features are the negotiated virtio features.
func (vm *VM) Features() uint64 { return vm.features }

// Protocol is the negotiated protocol features.
func (vm *VM) Protocol() uint64 {
	vm.mu.Lock()
	defer vm.mu.Unlock()
	return vm.protocol
}

// Memory is the guest's RAM.
func (vm *VM) Memory() *Memory { return vm.memory }

// Queue is the virtqueue with that index.
func (vm *VM) Queue(index int) *Queue { return vm.queues[index] }

// Queues are all the virtqueues.
func (vm *VM) Queues() []*Queue { return vm.queues }

// Conn is the current connection, for messages that the VM would not send.
func (vm *VM) Conn() *Conn { return vm.conn.Load() }

// Connected tells whether both sides still hold the connection.
func (vm *VM) Connected() bool { return !vm.Conn().WaitHangUp(0) }

// Close vanishes as a killed QEMU does, and frees the memory. No queue may be in use.
func (vm *VM) Close() error {
	if vm.closed.Swap(true) {
		return nil
	}
	_ = vm.Conn().Close() // ends a conversation that holds the lock
	vm.Disconnect()
	vm.goroutines.Wait()
	for _, q := range vm.queues {
		q.close()
	}
	vm.inflight.close()
	vm.log.close()
	if vm.memory == nil {
		return nil
	}
	return vm.memory.Close()
}

// Options are those of the VM, with the defaults filled in.
func (vm *VM) Options() Options { return vm.options }
