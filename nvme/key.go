package nvme

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"os"
	"strings"

	"github.com/google/uuid"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// key is a reservation key. Sidecars of all releases read each other's, so this
// layout must never change:
//
//	bits 63-48  "vb"
//	     47-16  the process
//	     15-10  how often it has changed its host ID
//	      9-8   its role
//	      7-0   a counter, which it raises to show that it is alive
type key uint64

const keyPrefix = 0x7662

// processID names a sidecar in its keys. It is the low half of its run.
type processID uint32

// registrantID is the part of a key that lasts as long as its host ID does. Zero is none.
type registrantID uint64

// role is what a key says of its VM.
type role uint8

const (
	roleWaiting role = iota // it has not written, and may be ignored
	roleRunning             // it runs, so it must be challenged before it is removed
	rolePaused              // it may be removed at once, which tells it not to resume
	roleGrant               // no VM: "volume take" keeps the volume for a host
)

func newRegistrantID(p processID) registrantID { return keyPrefix<<38 | registrantID(p)<<6 }

func (id registrantID) process() processID { return processID(id >> 6) }

// next is for the process's next host ID.
func (id registrantID) next() registrantID { return id&^63 | (id+1)&63 }

func (id registrantID) key(r role, counter uint8) key { return key(id)<<10 | key(r)<<8 | key(counter) }

func (k key) ours() bool       { return k>>48 == keyPrefix }
func (k key) id() registrantID { return registrantID(k >> 10) }
func (k key) role() role       { return role(k >> 8 & 3) }
func (k key) counter() uint8   { return uint8(k) }
func (k key) String() string   { return fmt.Sprintf("%#016x", uint64(k)) }

// grantee stands for a host in a key with [roleGrant].
func grantee(hostNQN string) processID { return processID(crc32.ChecksumIEEE([]byte(hostNQN))) }

func (k key) grants(hostNQN string) bool {
	return k.ours() && k.role() == roleGrant && k.id().process() == grantee(hostNQN)
}

// A host ID of our own tells other hosts who we are: 8 bytes of the machine's name,
// 3 of the process ID, and 5 that repeat the key's registrant ID.
const hostNameBytes = 8

func (id registrantID) hostID() (hostID uuid.UUID) {
	name, _ := os.Hostname()
	name, _, _ = strings.Cut(name, ".")
	if len(name) > hostNameBytes {
		name = name[:3] + "~" + name[len(name)-4:] // hosts usually differ at the end
	}
	copy(hostID[:], name)
	binary.BigEndian.PutUint64(hostID[hostNameBytes:], uint64(os.Getpid())<<40|uint64(id)&(1<<40-1))
	return hostID
}

// describeRegistrant says in words who has a key.
func describeRegistrant(r spec.Registrant) string {
	k, tail := key(r.Key), binary.BigEndian.Uint64(r.HostID[hostNameBytes:])
	who, where := "a sidecar", ""
	name := strings.TrimRight(string(r.HostID[:hostNameBytes]), "\x00")
	if (tail^uint64(k.id()))&(1<<40-1) == 0 && !strings.ContainsFunc(name, func(r rune) bool { return r <= ' ' || r > '~' }) {
		who, where = fmt.Sprintf("sidecar process %d", tail>>40), " on host "+name
	}
	switch {
	case !k.ours():
		who, where = "another program", ""
	case k.role() == roleGrant:
		who = "the command 'volume take'"
	}
	return fmt.Sprintf("%s%s (key %v, host ID %v)", who, where, k, uuid.UUID(r.HostID))
}
