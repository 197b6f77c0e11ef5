package dhchap

import (
	"crypto/sha256"
	"crypto/sha512"
	"encoding/binary"
	"fmt"
	"hash"
)

var le = binary.LittleEndian

// hashes are by their identifier, in messages and in secrets.
var hashes = [...]func() hash.Hash{1: sha256.New, 2: sha512.New384, 3: sha512.New}

// kind is a message's first two bytes: its class and its number.
type kind [2]byte

var (
	negotiate = kind{0, 0x00}
	challenge = kind{1, 0x01}
	reply     = kind{1, 0x02}
	success1  = kind{1, 0x03}
	success2  = kind{1, 0x04}
	failure2  = kind{0, 0xf0} // from the host
	failure1  = kind{0, 0xf1} // from the controller
)

const (
	headerBytes  = 16
	failureBytes = 8
	// receiveBytes holds the longest message, a challenge for ffdhe8192.
	receiveBytes = 4096
)

// reason explains a failure message.
type reason uint8

const (
	reasonFailed reason = iota + 1
	reasonProtocol
	reasonSecureChannel
	reasonHash
	reasonGroup
	reasonPayload
	reasonMessage
)

func (r reason) String() string {
	switch r {
	case reasonFailed:
		return "authentication failed"
	case reasonProtocol:
		return "it does not use DH-HMAC-CHAP"
	case reasonSecureChannel:
		return "it wants TLS, which is not supported"
	case reasonHash:
		return "no usable hash"
	case reasonGroup:
		return "no usable Diffie-Hellman group"
	case reasonPayload:
		return "incorrect payload"
	case reasonMessage:
		return "incorrect message"
	}
	return fmt.Sprintf("reason %#x", uint8(r))
}

// refusal is a failure message from the target.
type refusal reason

func (r refusal) Error() string {
	return fmt.Sprintf("the target refused authentication (%v): check this host's DH-HMAC-CHAP settings there", reason(r))
}

// objection is a fault in the target's message, of which the target is told.
type objection struct {
	reason reason
	error
}

func (o objection) Unwrap() error { return o.error }

func malformed(r reason, format string, args ...any) error {
	return objection{r, fmt.Errorf("the target breaks the DH-HMAC-CHAP protocol: "+format, args...)}
}

func newMessage(k kind, transaction uint16, size int) []byte {
	msg := make([]byte, size)
	copy(msg, k[:])
	le.PutUint16(msg[4:], transaction)
	return msg
}

// negotiateMessage offers every hash and group, strongest first.
func negotiateMessage(transaction uint16) []byte {
	const protocols, dhchap = 1, 1
	msg := newMessage(negotiate, transaction, 8+64)
	msg[7], msg[8] = protocols, dhchap
	msg[10] = byte(copy(msg[12:], []byte{3, 2, 1}))
	msg[11] = byte(copy(msg[42:], []byte{5, 4, 3, 2, 1, 0}))
	return msg
}

// checkHeader wants a buffer of receiveBytes, as do the parsers.
func checkHeader(msg []byte, want kind, transaction uint16) error {
	switch got := kind(msg); {
	case got == failure1:
		return refusal(msg[7])
	case got != want:
		return malformed(reasonMessage, "message %x came instead of %x", got[:], want[:])
	case le.Uint16(msg[4:]) != transaction:
		return malformed(reasonPayload, "a message belongs to another transaction")
	}
	return nil
}

// terms is what the target's challenge says.
type terms struct {
	hash     func() hash.Hash
	group    group
	sequence uint32
	value    []byte
	public   []byte // empty for group 0
}

func parseChallenge(msg []byte, transaction uint16) (terms, error) {
	if err := checkHeader(msg, challenge, transaction); err != nil {
		return terms{}, err
	}
	size, hashID, groupID, publicSize := int(msg[6]), int(msg[8]), int(msg[9]), int(le.Uint16(msg[10:]))
	switch {
	case hashID == 0 || hashID >= len(hashes):
		return terms{}, malformed(reasonHash, "it chose hash %d, which was not offered", hashID)
	case size != hashes[hashID]().Size():
		return terms{}, malformed(reasonPayload, "its challenge for hash %d has %d bytes", hashID, size)
	case groupID >= len(groups):
		return terms{}, malformed(reasonGroup, "it chose group %d, which was not offered", groupID)
	case publicSize > groups[groupID].bytes, publicSize == 0 && groupID != 0:
		return terms{}, malformed(reasonPayload, "its public value for group %d has %d bytes", groupID, publicSize)
	}
	body := msg[headerBytes:]
	return terms{hashes[hashID], groups[groupID], le.Uint32(msg[12:]), body[:size], body[size:][:publicSize]}, nil
}

// parseSuccess returns the controller's response, or nil if it sent none.
func parseSuccess(msg []byte, transaction uint16, size int) ([]byte, error) {
	if err := checkHeader(msg, success1, transaction); err != nil {
		return nil, err
	}
	if msg[8]&1 == 0 {
		return nil, nil
	}
	if int(msg[6]) != size {
		return nil, malformed(reasonPayload, "its response has %d bytes instead of %d", msg[6], size)
	}
	return msg[headerBytes:][:size], nil
}
