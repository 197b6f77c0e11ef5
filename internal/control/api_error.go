package control

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
)

// Code is the kind of an [Error]. Programs rely on these, so none changes its meaning.
type Code string

// The codes.
const (
	CodeBadRequest  Code = "bad_request"  // the route, the method or the JSON is wrong
	CodeNotFound    Code = "not_found"    // no disk or job has that name
	CodeInvalid     Code = "invalid"      // a setting or a change is wrong
	CodeConflict    Code = "conflict"     // another disk has the name or the socket, or another job has the disk
	CodeTooMany     Code = "too_many"     // the sidecar has all the disks that it can
	CodeInUse       Code = "in_use"       // a VM is attached
	CodeUnreachable Code = "unreachable"  // no path to the target connects
	CodeStartFailed Code = "start_failed" // the disk or job cannot start for another reason
	CodeBusy        Code = "busy"         // something is still under way, or the sidecar is exiting
	CodeNotStored   Code = "not_stored"   // the change would not survive a crash
	// CodeNoCheckpoint says that an incremental backup is impossible, and a full one is needed.
	CodeNoCheckpoint Code = "no_checkpoint"
)

// codes has each code's HTTP status, and whether the same call may succeed later.
var codes = map[Code]struct {
	status int
	retry  bool
}{
	CodeBadRequest:   {http.StatusBadRequest, false},
	CodeNotFound:     {http.StatusNotFound, false},
	CodeInvalid:      {http.StatusUnprocessableEntity, false},
	CodeConflict:     {http.StatusConflict, false},
	CodeTooMany:      {http.StatusConflict, false},
	CodeInUse:        {http.StatusConflict, true},
	CodeUnreachable:  {http.StatusBadGateway, true},
	CodeStartFailed:  {http.StatusUnprocessableEntity, false},
	CodeBusy:         {http.StatusServiceUnavailable, true},
	CodeNoCheckpoint: {http.StatusConflict, false},
	CodeNotStored:    {http.StatusInternalServerError, true},
}

// Error is a call's failure, as the API reports it.
type Error struct {
	Code    Code   `json:"code"`
	Message string `json:"message"`
	Retry   bool   `json:"retry"`
}

func (e *Error) Error() string { return e.Message }

// Errorf returns an [Error].
func (c Code) Errorf(format string, args ...any) error {
	return &Error{Code: c, Message: strings.ReplaceAll(fmt.Sprintf(format, args...), "\n", "; "), Retry: codes[c].retry}
}

// CodeOf is the code of an [Error] in err, and otherwise [CodeInvalid].
func CodeOf(err error) Code {
	if e, ok := errors.AsType[*Error](err); ok {
		return e.Code
	}
	return CodeInvalid
}

type errorBody struct {
	Error *Error `json:"error"`
}

func writeError(w http.ResponseWriter, err error) {
	code := CodeOf(err)
	e, _ := errors.AsType[*Error](code.Errorf("%v", err))
	writeJSON(w, codes[code].status, errorBody{e})
}
