package vhostuser

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/virtio/virtioblk"
)

// silenceTimeout is how long a new front end may say nothing before that is logged.
const silenceTimeout = 3 * time.Second

const problemSilent = "the front end is silent, as QEMU 7.2 is once it has missed a restart: if the VM is running, pause and resume it"

// session is one front end's connection. Only its own goroutine touches it, apart
// from conn, peer and gone.
type session struct {
	server *Server
	log    *zap.Logger
	conn   *net.UnixConn
	peer   unix.Ucred
	gone   chan struct{}
	// final ends one stop timeout after the server was told to end, or as soon as
	// the front end hangs up. Every wait derives from it.
	final context.Context

	spoke    bool   // a message has arrived
	greeted  bool   // protocol features were negotiated on this connection
	features uint64 // as accepted
	channel  int    // the backend channel, or -1
	toldSize uint64 // the size last read by the front end
	refused  bool
	problem  string

	namedRing   bool
	presence    presence
	badSetUp    string    // a message that was refused since rings last started
	lastRefusal time.Time // of any message

	attachment attachment
	sawRing    bool // one has been ready to start
	sawStop    bool // one has been stopped
	hold       hold
	transfer   <-chan error // of a device state that is being loaded

	mem          *guestmem.Map
	remapPending <-chan time.Time // while a removed region may yet come back
	dirty        *guestmem.DirtyLog
	logLost      bool // all memory is still to be marked in it
	inflight     inflight
	vrings       [maxRings]*vring
	running      int // rings
	sets         []*ringSet
	stopBy       time.Time // shared by the rings that stop together
	lastStop     time.Time
	maxSets      int
}

func newSession(s *Server, conn *net.UnixConn) *session {
	next := &session{
		server: s, log: s.log, conn: conn, gone: make(chan struct{}),
		channel: -1, mem: new(guestmem.Map), maxSets: s.options.Group.pool.Size(),
	}
	withFD(conn, func(fd int) {
		if peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
			next.peer = *peer
		}
	})
	return next
}

func (s *session) serve(ctx context.Context) error {
	defer s.server.release(s)
	final, expire := context.WithCancel(context.WithoutCancel(ctx))
	defer expire()
	defer context.AfterFunc(ctx, func() {
		select {
		case <-time.After(s.server.options.StopTimeout):
			expire()
		case <-final.Done():
		}
	})()
	s.final = final
	stopWatching, err := onHangUp(s.conn, expire)
	if err != nil {
		_ = s.conn.Close()
		s.log.Error("dropped the front end", zap.Int32("pid", s.peer.Pid), zap.Error(err))
		return err
	}

	messages := make(chan *message)
	var readErr error
	go func() {
		defer close(messages)
		for readErr == nil {
			var m *message
			if m, readErr = readMessage(s.conn); m != nil {
				messages <- m
			}
		}
	}()
	err = s.run(ctx, messages)
	s.hold.end()

	// On our own exit the socket stays open until the rings are quiet: QEMU would
	// otherwise turn to the next process while we still serve them.
	exiting := err == nil
	if exiting {
		s.quiesce()
		restarting := !hungUp(s.conn)
		if s.releaseDevice(restarting); !restarting {
			s.noteDeparture(nil)
		}
	}
	stopWatching()
	_ = s.conn.Close()
	for m := range messages {
		m.close()
	}
	if errors.Is(err, errUnreadable) {
		err = readErr
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	if err != nil {
		s.log.Error("dropped the front end", zap.Int32("pid", s.peer.Pid), zap.Error(err))
	}
	if !exiting {
		s.quiesce()
		s.noteDeparture(err)
		s.inflight.disown()
		s.releaseDevice(false)
	}
	s.close()
	if s.spoke && !exiting && err == nil {
		s.log.Info("front end left", zap.Int32("pid", s.peer.Pid))
	}
	return err
}

var errUnreadable = errors.New("no more messages")

// run returns nil when ctx ends, and otherwise the reason why the session does.
func (s *session) run(ctx context.Context, messages <-chan *message) error {
	var resized <-chan struct{}
	if dev, ok := s.server.dev.(block.Resizer); ok {
		resized = dev.Resized()
	}
	silence := time.After(silenceTimeout)
	for ctx.Err() == nil {
		s.notePresence()
		s.show(false)
		var err error
		select {
		case m, ok := <-messages:
			if !ok {
				return errUnreadable
			}
			err = s.handle(m)
		case <-s.hold.ticks:
			err = s.checkHeldRings()
		case <-s.hold.logEnded:
			err = s.releaseHold("dirty logging has ended")
		case <-s.presence.retried:
			s.server.absent.Store(nil)
		case <-resized:
			s.refreshDisk()
			s.announceSize(false)
		case <-s.remapPending:
			s.remapPending = nil
			s.installMemory()
		case <-silence:
			if !s.spoke {
				s.log.Warn(problemSilent, zap.Int32("pid", s.peer.Pid))
			}
		case <-ctx.Done():
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// handle answers one message. A failure that the front end cannot be told of ends
// the session, or it would go on with a wrong picture of us.
func (s *session) handle(m *message) error {
	defer m.close()
	if !s.spoke {
		s.spoke = true
		s.server.connections.Add(1)
		s.log.Info("front end attached", zap.Int32("pid", s.peer.Pid))
	}
	h, known := handlers[m.Request]
	err := errors.New("not supported")
	if known {
		err = h.handle(s, m)
	}
	if err != nil && known && m.Request != setConfig {
		s.noteRefusal(m.Request, err)
	}
	s.notePresence()
	s.show(false)
	if entry := s.log.Check(zap.DebugLevel, m.Request.String()); entry != nil {
		entry.Write(zap.Uint32("bytes", m.Size), zap.Error(err))
	}

	acknowledge := !h.replies && m.Flags&flagNeedReply != 0
	var status uint64
	switch {
	case err == nil:
	case errors.Is(err, io.EOF):
		return err
	case errors.Is(err, errRefused):
		status = 1
	case acknowledge:
		s.log.Warn("refused a message", zap.Stringer("message", m.Request), zap.Error(err))
		status = 1
	default:
		return fmt.Errorf("%v: %w", m.Request, err)
	}
	if acknowledge {
		m.reply = wire.AppendUint64(nil, status)
	} else if !h.replies {
		return nil
	}
	return m.sendReply(s.conn)
}

// disk is the device as the guest's driver sees it now.
func (s *session) disk() virtioblk.Disk {
	info := s.server.dev.Info()
	info.ReadOnly = info.ReadOnly || s.server.options.ReadOnly
	return virtioblk.NewDisk(info, s.server.options.Serial, s.features)
}

func (s *session) refreshDisk() {
	disk := s.disk()
	s.onRingSets(func(set *ringSet) { set.disk = disk })
}

// announceSize has the front end read the configuration again, if its size may be
// out of date. QEMU ignores that while the device is stopped, so each start
// repeats it.
func (s *session) announceSize(anyway bool) {
	if s.channel < 0 || s.running == 0 || !anyway && s.toldSize == s.server.dev.Info().Size {
		return
	}
	// No reply is asked for: QEMU would first send GET_CONFIG and wait for ours.
	if err := unix.Send(s.channel, encode(backendConfigChange, 0, nil), unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL); err != nil {
		s.log.Warn("cannot tell the front end the disk's size", zap.Error(err))
	}
}

// complain logs why the VM gets no service, and shows it in Stats.
func (s *session) complain(problem string) {
	if problem != s.problem {
		s.problem = problem
		s.log.Error(problem, zap.Int32("pid", s.peer.Pid))
	}
}

// quiesce brings all I/O to an end. Unlike a stop that the front end asked for, it
// leaves what did not finish marked in the inflight area.
func (s *session) quiesce() {
	s.onRingSets(func(set *ringSet) { set.haltAll(haltDisabled) })
	s.drain(time.Now().Add(s.server.options.StopTimeout), anySlot)
}

// releaseDevice ends the session's use of the device. No request is open.
func (s *session) releaseDevice(restarting bool) {
	for _, set := range s.sets {
		if err := set.close(); err != nil {
			s.log.Warn("cannot close a queue", zap.Error(err))
		}
	}
	s.sets = nil
	s.detach(restarting)
	if s.running > 0 {
		s.stopDevice()
	}
}

// close releases what the front end has sent, after releaseDevice.
func (s *session) close() {
	s.releaseRegions(s.mem.Regions())
	s.attachment.token.moveTo(nil)
	s.inflight.close()
	_ = s.transferResult()
	if s.dirty != nil {
		_ = s.dirty.Close()
	}
	for _, v := range s.vrings {
		if v != nil {
			v.kick.replace(noEvent)
			v.call.replace(noEvent)
			v.fault.replace(noEvent)
		}
	}
	if s.channel >= 0 {
		_ = unix.Close(s.channel)
	}
}
