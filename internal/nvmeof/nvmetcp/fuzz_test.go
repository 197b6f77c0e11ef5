package nvmetcp

import (
	"bytes"
	"hash/crc32"
	"slices"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// FuzzPDU feeds a queue with open commands any stream, a few bytes at a time.
func FuzzPDU(f *testing.F) {
	const length, guard = 64, 0xee
	data := make([]byte, length)
	f.Add(uint8(0), uint8(200), slices.Concat(pdu(pduC2HData, flagLast, 0, 0, length, data), response(0), response(4)))
	f.Add(uint8(0), uint8(6), slices.Concat(pdu(pduC2HData, 0, 1, 0, 8, data[:8]), pdu(pduC2HData, 12, 1, 8, 56, data[8:])))
	f.Add(uint8(0), uint8(23), slices.Concat(pdu(pduR2T, 0, 2, 0, 32, nil), pdu(pduR2T, 0, 2, 32, 32, nil), response(2)))
	digested := terms{headerDigest: 4, dataDigest: 4, alignment: 4}.seal(pdu(0, 0, 0, 0, length, data), pduC2HData, 12, 24, length)
	f.Add(uint8(3), uint8(9), le.AppendUint32(slices.Concat(digested, data), crc32.Checksum(data, castagnoli)))

	f.Fuzz(func(t *testing.T, digests, step uint8, stream []byte) {
		c, peer := pair(t, terms{headerDigest: int(digests & 1 * 4), dataDigest: int(digests & 2 * 2)})
		c.limits.CapsuleBytes = 0
		// Only the four pieces of the two reads may change.
		memory := bytes.Repeat([]byte{guard}, 16*length)
		piece := func(i int) []byte { return memory[(2*i+1)*length:][:length/2] }
		c.Submit(command(0, nvmespec.IORead, 0, nvme.Direct, piece(0), piece(1)))
		c.Submit(command(1, nvmespec.IORead, 0, nvme.Copy, piece(2), piece(3)))
		c.Submit(command(2, nvmespec.IOWrite, 0, nvme.Direct, piece(4), piece(5)))
		c.Submit(command(3, nvmespec.IOWrite, 0, nvme.Copy, piece(6), piece(7)))
		c.Submit(command(4, nvmespec.IOFlush, 0, nvme.NoData))
		c.Flush()

		open := map[uint16]bool{0: true, 1: true, 2: true, 3: true, 4: true}
		wipe := func(id uint16) {
			if id < 2 {
				copy(piece(2*int(id)), bytes.Repeat([]byte{guard}, length))
				copy(piece(2*int(id)+1), bytes.Repeat([]byte{guard}, length))
			}
		}
		var err error
		for chunk := range slices.Chunk(stream[:min(len(stream), 4096)], int(step)+1) {
			must(peer.Write(chunk))
			for err == nil && !c.Arm() {
				var done [1]nvme.Completion
				var n int
				if n, err = c.Poll(done[:]); n == 0 {
					continue
				}
				id := (*nvmespec.CQE)(&done[0].Entry).ID()
				if !open[id] {
					t.Fatalf("command %d completed, and was not open", id)
				}
				delete(open, id)
				wipe(id) // from now on these may not change either
			}
			if err != nil {
				break
			}
		}
		for id := range open {
			wipe(id)
		}
		if bytes.Count(memory, []byte{guard}) != len(memory) {
			t.Fatal("memory outside the open reads changed")
		}
	})
}

func FuzzHandshake(f *testing.F) {
	f.Add(uint8(0), initialResponse(func([]byte) {}))
	f.Add(uint8(3), initialResponse(func(h []byte) { h[10], h[11] = 31, 3 }))
	f.Fuzz(func(t *testing.T, digests uint8, answer []byte) {
		// Our request lands behind the answer, and pads a short one.
		agreed, err := handshake(bytes.NewBuffer(slices.Clone(answer)), digests&3)
		if err != nil {
			return
		}
		head := agreed.seal(make([]byte, len(outgoing{}.headBuffer)), pduCommand, 0, commandBytes, 1)
		if header(head).dataOffset() != len(head) || agreed.maxData < 4096 {
			t.Fatalf("agreed to %+v", agreed)
		}
	})
}
