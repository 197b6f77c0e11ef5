package doctor

import (
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"syscall"

	"golang.org/x/sys/unix"
)

// From linux/dcbnl.h.
const (
	dcbCmdIEEEGet = 21 // DCB_CMD_IEEE_GET

	dcbAttrIfname = 1  // DCB_ATTR_IFNAME
	dcbAttrIEEE   = 13 // DCB_ATTR_IEEE, which holds the next two

	dcbAttrIEEEPFC      = 2 // DCB_ATTR_IEEE_PFC: a struct ieee_pfc
	dcbAttrIEEEAppTable = 3 // DCB_ATTR_IEEE_APP_TABLE: a struct dcb_app for each entry

	appSelectorDSCP = 5 // IEEE_8021QAZ_APP_SEL_DSCP

	sizeofDCBMsg = 4
	sizeofDCBApp = 4
)

var native = binary.NativeEndian

// flowControl is an interface's Data Center Bridging settings, as far as they concern RoCE.
type flowControl struct {
	lossless   uint8         // a bit for each priority that has PFC
	priorities map[uint8]int // by DSCP
}

var errNoDCB = errors.New("its driver does not report PFC through the kernel's DCB interface")

// readFlowControl needs no privilege.
func readFlowControl(iface string) (flowControl, error) {
	reply, err := askKernel(dcbRequest(iface))
	if err != nil {
		return flowControl{}, fmt.Errorf("ask the kernel: %w", err)
	}
	return parseDCBReply(reply)
}

func dcbRequest(iface string) []byte {
	name := append([]byte(iface), 0)
	attribute := unix.SizeofNlAttr + len(name)
	m := native.AppendUint32(nil, uint32(unix.SizeofNlMsghdr+sizeofDCBMsg+align(attribute)))
	m = native.AppendUint16(native.AppendUint16(m, unix.RTM_GETDCB), unix.NLM_F_REQUEST)
	m = native.AppendUint64(m, 0) // the sequence number and the port
	m = append(m, unix.AF_UNSPEC, dcbCmdIEEEGet, 0, 0)
	m = native.AppendUint16(native.AppendUint16(m, uint16(attribute)), dcbAttrIfname)
	return append(append(m, name...), make([]byte, align(attribute)-attribute)...)
}

func align(n int) int { return (n + unix.NLA_ALIGNTO - 1) &^ (unix.NLA_ALIGNTO - 1) }

func askKernel(request []byte) ([]byte, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	if err := unix.Sendto(fd, request, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return nil, err
	}
	// The kernel has answered by the time that the send returns.
	reply := make([]byte, 1<<16)
	n, _, err := unix.Recvfrom(fd, reply, unix.MSG_DONTWAIT)
	return reply[:max(n, 0)], err
}

func parseDCBReply(reply []byte) (flowControl, error) {
	messages, err := syscall.ParseNetlinkMessage(reply)
	if err != nil || len(messages) == 0 || len(messages[0].Data) < sizeofDCBMsg {
		return flowControl{}, errors.New("the kernel's answer is malformed")
	}
	body := messages[0].Data
	if messages[0].Header.Type == unix.NLMSG_ERROR {
		if errno := unix.Errno(-int32(native.Uint32(body))); errno != unix.EOPNOTSUPP {
			return flowControl{}, fmt.Errorf("ask the kernel: %w", errno)
		}
		return flowControl{}, errNoDCB
	}
	fc, err := flowControl{priorities: map[uint8]int{}}, errNoDCB
	for kind, ieee := range attributes(body[sizeofDCBMsg:]) {
		if kind != dcbAttrIEEE {
			continue
		}
		for kind, value := range attributes(ieee) {
			switch {
			case kind == dcbAttrIEEEPFC && len(value) >= 2:
				fc.lossless, err = value[1], nil // pfc_en
			case kind == dcbAttrIEEEAppTable:
				fc.addApps(value)
			}
		}
	}
	return fc, err
}

// addApps takes the highest of a DSCP's priorities, as the kernel does.
func (fc flowControl) addApps(table []byte) {
	for _, app := range attributes(table) {
		if len(app) >= sizeofDCBApp && app[0] == appSelectorDSCP {
			dscp := uint8(native.Uint16(app[2:]))
			fc.priorities[dscp] = max(fc.priorities[dscp], int(app[1]))
		}
	}
}

// attributes yields the type and the value of each, up to any that is malformed.
func attributes(data []byte) iter.Seq2[uint16, []byte] {
	return func(yield func(uint16, []byte) bool) {
		for len(data) >= unix.SizeofNlAttr {
			length, kind := int(native.Uint16(data)), native.Uint16(data[2:])&^(unix.NLA_F_NESTED|unix.NLA_F_NET_BYTEORDER)
			if length < unix.SizeofNlAttr || length > len(data) || !yield(kind, data[unix.SizeofNlAttr:length]) {
				return
			}
			data = data[min(align(length), len(data)):]
		}
	}
}
