// Package dhchap is the host's side of NVMe in-band authentication, DH-HMAC-CHAP.
//
//	host                  controller
//	Negotiate     ──▶                  offers hashes and groups
//	              ◀──     Challenge    picks one of each
//	Reply         ──▶                  proves the host; may challenge back
//	              ◀──     Success1     proves the controller, if challenged
//	Success2      ──▶                  only if it was
package dhchap

import (
	"crypto/hmac"
	"errors"
	"fmt"
	"hash"
)

// Channel carries messages on one queue, in Authentication Send and Receive
// commands.
type Channel interface {
	Send(msg []byte) error
	// Receive fills buf, which comes zeroed, from its start.
	Receive(buf []byte) error
}

// Config names both sides, as the queue's Connect command did.
type Config struct {
	HostNQN, SubsystemNQN string
	Host                  *Secret
	Controller            *Secret // nil trusts the target without proof
}

// The failures that an operator cures with another key.
var (
	ErrNoSecret = errors.New("the target demands authentication: " +
		"put this host's DH-HMAC-CHAP secret in a file, and name it with --dhchap-secret-file")
	ErrHostSecret       = errors.New("the target refused the host's secret")
	ErrControllerSecret = errors.New("the target did not prove that it has the controller's secret")
)

// Authenticate runs one exchange. After an error the queue is of no use.
func Authenticate(ch Channel, cfg Config) error {
	if cfg.Host == nil {
		return ErrNoSecret
	}
	x := exchange{Config: cfg, ch: ch, transaction: le.Uint16(random(2))}
	err := x.run()
	if o, ok := errors.AsType[objection](err); ok {
		msg := newMessage(failure2, x.transaction, failureBytes)
		msg[6], msg[7] = 1, byte(o.reason)
		_ = ch.Send(msg) // a courtesy: the target may well hang up instead of answering
	}
	return err
}

type exchange struct {
	Config
	ch          Channel
	transaction uint16
	hash        func() hash.Hash
	shared      []byte // from Diffie-Hellman; nil without it
}

func (x *exchange) run() error {
	msg, err := x.ask(negotiateMessage(x.transaction))
	if err != nil {
		return err
	}
	t, err := parseChallenge(msg, x.transaction)
	if err != nil {
		return err
	}
	answer, expected, err := x.answer(t)
	if err != nil {
		return err
	}
	if msg, err = x.ask(answer); err != nil {
		// Linux's target often hangs up before its refusal has gone out.
		return fmt.Errorf("%w; if this repeats, %s", err, x.refused().Error())
	}
	proof, err := parseSuccess(msg, x.transaction, len(t.value))
	switch {
	case errors.Is(err, refusal(reasonFailed)):
		return x.refused()
	case err != nil || x.Controller == nil:
		return err
	case !hmac.Equal(proof, expected):
		return objection{reasonFailed, fmt.Errorf(
			"%w: --dhchap-ctrl-secret-file must hold the controller key that the target has for %s", ErrControllerSecret, x.HostNQN)}
	}
	return x.send(newMessage(success2, x.transaction, headerBytes))
}

func (x *exchange) refused() error {
	err := fmt.Errorf("%w: --dhchap-secret-file must hold the key that the target has for %s", ErrHostSecret, x.HostNQN)
	if x.Controller != nil {
		// Linux answers the same way in this case.
		return fmt.Errorf("%w (if it does, the target has no controller key for mutual authentication)", err)
	}
	return err
}

// answer builds the Reply, and the response that a genuine controller gives to it.
func (x *exchange) answer(t terms) (msg, expected []byte, err error) {
	x.hash = t.hash
	var public []byte
	if len(t.public) > 0 {
		var ok bool
		if public, x.shared, ok = t.group.exchange(t.public); !ok {
			return nil, nil, malformed(reasonPayload, "its public value lies outside the group")
		}
	}
	size := len(t.value)
	msg = newMessage(reply, x.transaction, headerBytes+2*size+len(public))
	msg[6] = byte(size)
	le.PutUint16(msg[10:], uint16(len(public)))
	copy(msg[headerBytes:], x.response(x.Host, t.value, t.sequence, "HostHost", x.HostNQN, x.SubsystemNQN))
	copy(msg[headerBytes+2*size:], public)
	if x.Controller != nil {
		// Sequence number 0 would mean that there is no challenge.
		value, sequence := random(size), max(le.Uint32(random(4)), 1)
		msg[8] = 1
		le.PutUint32(msg[12:], sequence)
		copy(msg[headerBytes+size:], value)
		expected = x.response(x.Controller, value, sequence, "Controller", x.SubsystemNQN, x.HostNQN)
	}
	return msg, expected, nil
}

// response is how the side named self proves its secret to peer.
func (x *exchange) response(s *Secret, value []byte, sequence uint32, role, self, peer string) []byte {
	if x.shared != nil {
		session := x.hash()
		session.Write(x.shared)
		augmented := hmac.New(x.hash, session.Sum(nil))
		augmented.Write(value)
		value = augmented.Sum(nil)
	}
	mac := hmac.New(x.hash, s.key(self))
	mac.Write(value)
	mac.Write(le.AppendUint16(le.AppendUint32(nil, sequence), x.transaction))
	mac.Write([]byte("\x00" + role + self + "\x00" + peer)) // the first zero: no secure channel
	return mac.Sum(nil)
}

func (x *exchange) send(msg []byte) error {
	if err := x.ch.Send(msg); err != nil {
		return fmt.Errorf("send an authentication message: %w", err)
	}
	return nil
}

func (x *exchange) ask(msg []byte) ([]byte, error) {
	if err := x.send(msg); err != nil {
		return nil, err
	}
	buf := make([]byte, receiveBytes)
	if err := x.ch.Receive(buf); err != nil {
		return nil, fmt.Errorf("receive an authentication message: %w", err)
	}
	return buf, nil
}
