package nvmespec

import (
	"errors"
	"fmt"
)

// Status is a completion's status field, without the phase bit.
type Status uint16

// Status codes, with their type in bits 10:8.
const (
	StatusOK               Status = 0x000
	StatusInvalidOpcode    Status = 0x001
	StatusInvalidField     Status = 0x002
	StatusTransferError    Status = 0x004
	StatusPowerLoss        Status = 0x005
	StatusInternal         Status = 0x006
	StatusQueueDeleted     Status = 0x008
	StatusInvalidNamespace Status = 0x00b
	StatusSequenceError    Status = 0x00c
	StatusSGLSegment       Status = 0x00d
	StatusSGLCount         Status = 0x00e
	StatusSGLLength        Status = 0x00f
	StatusSGLType          Status = 0x011
	StatusSGLOffset        Status = 0x016
	StatusSanitizing       Status = 0x01d
	StatusSGLGranularity   Status = 0x01e
	StatusWriteProtected   Status = 0x020
	StatusInterrupted      Status = 0x021
	StatusTransient        Status = 0x022
	StatusMediaNotReady    Status = 0x024
	StatusOutOfRange       Status = 0x080
	StatusCapacityExceeded Status = 0x081
	StatusNotReady         Status = 0x082
	StatusReserved         Status = 0x083
	StatusFormatting       Status = 0x084
	StatusConnectFormat    Status = 0x180
	StatusConnectBusy      Status = 0x181
	StatusConnectParameter Status = 0x182
	StatusConnectHost      Status = 0x184
	StatusAuthRequired     Status = 0x191
	StatusWriteFault       Status = 0x280
	StatusReadError        Status = 0x281
	StatusAccessDenied     Status = 0x286
	StatusPathError        Status = 0x300
	StatusANALost          Status = 0x301
	StatusANAInaccessible  Status = 0x302
	StatusANAChanging      Status = 0x303

	// DoNotRetry is the DNR bit.
	DoNotRetry Status = 1 << 14
)

var statusNames = map[Status]string{
	StatusOK:               "success",
	StatusInvalidOpcode:    "invalid opcode",
	StatusInvalidField:     "invalid field in command",
	StatusTransferError:    "data transfer error",
	StatusPowerLoss:        "aborted for a power loss",
	StatusQueueDeleted:     "aborted, because its queue was deleted",
	StatusSanitizing:       "sanitize in progress",
	StatusTransient:        "transient transport error",
	StatusMediaNotReady:    "media not ready",
	StatusFormatting:       "format in progress",
	StatusInternal:         "internal error",
	StatusInvalidNamespace: "invalid namespace",
	StatusSequenceError:    "command sequence error",
	StatusSGLLength:        "invalid data length",
	StatusSGLSegment:       "invalid SGL segment",
	StatusSGLCount:         "invalid number of SGL descriptors",
	StatusSGLType:          "invalid SGL descriptor type",
	StatusSGLOffset:        "invalid SGL offset",
	StatusSGLGranularity:   "invalid SGL granularity",
	StatusWriteProtected:   "namespace is write-protected",
	StatusInterrupted:      "command interrupted",
	StatusOutOfRange:       "block out of range",
	StatusCapacityExceeded: "capacity exceeded",
	StatusNotReady:         "namespace not ready",
	StatusReserved:         "reservation conflict",
	StatusConnectFormat:    "incompatible format",
	StatusConnectBusy:      "controller busy",
	StatusConnectParameter: "invalid parameter",
	StatusConnectHost:      "invalid host",
	StatusAuthRequired:     "authentication required",
	StatusWriteFault:       "write fault",
	StatusReadError:        "unrecovered read error",
	StatusAccessDenied:     "access denied",
	StatusPathError:        "internal path error",
	StatusANALost:          "path lost for good (ANA)",
	StatusANAInaccessible:  "path inaccessible (ANA)",
	StatusANAChanging:      "path changing state (ANA)",
}

// Code is the status code and its type.
func (s Status) Code() Status { return s & 0x7ff }

// Final tells whether the target forbids a retry.
func (s Status) Final() bool { return s&DoNotRetry != 0 }

// PathRelated tells whether another path may do better.
func (s Status) PathRelated() bool { return s>>8&7 == 3 }

// Temporary tells whether the target expects the cause to pass by itself.
func (s Status) Temporary() bool {
	switch s.Code() {
	case StatusPowerLoss, StatusQueueDeleted, StatusSanitizing, StatusInterrupted, StatusTransient, StatusMediaNotReady, StatusNotReady, StatusFormatting:
		return !s.Final()
	}
	return !s.Final() && s.RetryDelay() != 0
}

// MayBlameSGL tells whether the way that the data was described may be at fault.
func (s Status) MayBlameSGL() bool {
	switch s.Code() {
	case StatusInvalidField, StatusSGLSegment, StatusSGLCount, StatusSGLLength, StatusSGLType, StatusSGLOffset, StatusSGLGranularity:
		return true
	}
	return false
}

// MediaError tells whether the medium, or the data on it, is at fault.
func (s Status) MediaError() bool { return s>>8&7 == 2 }

// RetryDelay is the CRD field: 0, or which of the controller's three delays applies.
func (s Status) RetryDelay() int { return int(s >> 11 & 3) }

// Is makes an invalid opcode match [errors.ErrUnsupported]. Linux's target offers
// Write Zeroes for every namespace, and answers so where its file system lacks it.
func (s Status) Is(target error) bool {
	return target == errors.ErrUnsupported && s.Code() == StatusInvalidOpcode
}

func (s Status) Error() string {
	if name, ok := statusNames[s.Code()]; ok {
		return fmt.Sprintf("%s (NVMe status %#x)", name, uint16(s.Code()))
	}
	return fmt.Sprintf("NVMe status %#x", uint16(s.Code()))
}
