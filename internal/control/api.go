package control

import (
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"net/http"
	"strconv"
	"sync"
	"time"
)

// callTime is the longest that a call waits for a disk to start or stop. It ends well
// within answerTime, and the work goes on.
const callTime = 20 * time.Second

// OpenAPI describes every route.
//
//go:embed openapi.yaml
var OpenAPI []byte

// Sidecar is what the API shows and steers. Its methods are safe for concurrent use, and
// repeating one changes nothing more.
type Sidecar interface {
	Info() SidecarInfo
	Change(SidecarChange) error

	Disks() []DiskInfo
	Disk(name string) (DiskInfo, error)
	// Add returns once the disk has started, or ctx has ended.
	Add(ctx context.Context, name string, disk NewDisk) (created bool, err error)
	Update(name string, change Change) error
	// Remove returns once the disk has stopped, or ctx has ended.
	Remove(ctx context.Context, name string, how Removal) error

	Jobs
}

// API serves the routes under /v1/, for all the control sockets of a sidecar.
type API struct {
	http.Handler
	sidecar Sidecar

	mu      sync.Mutex
	streams map[chan Event]struct{}
}

// NewAPI returns the API of a sidecar.
func NewAPI(sidecar Sidecar) *API {
	mux := http.NewServeMux()
	a := &API{Handler: mux, sidecar: sidecar, streams: map[chan Event]struct{}{}}
	for pattern, handle := range a.routes() {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			// The request is in, and the deadline for that would end the call.
			_ = http.NewResponseController(w).SetReadDeadline(time.Time{})
			if err := handle(w, r); err != nil {
				writeError(w, err)
			}
		})
	}
	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		writeError(w, CodeBadRequest.Errorf("there is no route %.20s %.200s; GET /v1/openapi.yaml lists them", r.Method, r.URL.Path))
	})
	return a
}

type route func(http.ResponseWriter, *http.Request) error

func (a *API) routes() map[string]route {
	return map[string]route{
		"GET /v1/openapi.yaml":    getOpenAPI,
		"GET /v1/sidecar":         a.getSidecar,
		"PATCH /v1/sidecar":       a.patchSidecar,
		"GET /v1/disks":           a.getDisks,
		"GET /v1/disks/{name}":    a.getDisk,
		"PUT /v1/disks/{name}":    a.putDisk,
		"PATCH /v1/disks/{name}":  a.patchDisk,
		"DELETE /v1/disks/{name}": a.deleteDisk,
		"GET /v1/events":          a.getEvents,

		"GET /v1/jobs":         a.getJobs,
		"GET /v1/jobs/{id}":    a.onJob(getJob),
		"PUT /v1/jobs/{id}":    a.onJob(a.putJob),
		"PATCH /v1/jobs/{id}":  a.onJob(a.patchJob),
		"DELETE /v1/jobs/{id}": a.onJob(a.deleteJob),

		"DELETE /v1/disks/{name}/checkpoints/{checkpoint}": a.deleteCheckpoint,
	}
}

func getOpenAPI(w http.ResponseWriter, _ *http.Request) error {
	w.Header().Set("Content-Type", "application/yaml")
	_, _ = w.Write(OpenAPI)
	return nil
}

func (a *API) getSidecar(w http.ResponseWriter, _ *http.Request) error {
	writeJSON(w, http.StatusOK, a.sidecar.Info())
	return nil
}

func (a *API) patchSidecar(w http.ResponseWriter, r *http.Request) error {
	var change SidecarChange
	if err := readJSON(r, &change); err != nil {
		return err
	}
	if err := a.sidecar.Change(change); err != nil {
		return err
	}
	return a.getSidecar(w, r)
}

func (a *API) getDisks(w http.ResponseWriter, _ *http.Request) error {
	writeJSON(w, http.StatusOK, append([]DiskInfo{}, a.sidecar.Disks()...))
	return nil
}

func (a *API) getDisk(w http.ResponseWriter, r *http.Request) error {
	return a.writeDisk(w, r, http.StatusOK)
}

func (a *API) writeDisk(w http.ResponseWriter, r *http.Request, status int) error {
	disk, err := a.sidecar.Disk(r.PathValue("name"))
	if err == nil {
		writeJSON(w, status, disk)
	}
	return err
}

func (a *API) putDisk(w http.ResponseWriter, r *http.Request) error {
	var disk NewDisk
	if err := readJSON(r, &disk); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(r.Context(), callTime)
	defer cancel()
	switch created, err := a.sidecar.Add(ctx, r.PathValue("name"), disk); {
	case err != nil:
		return err
	case created:
		return a.writeDisk(w, r, http.StatusCreated)
	}
	return a.getDisk(w, r)
}

func (a *API) patchDisk(w http.ResponseWriter, r *http.Request) error {
	var change Change
	if err := readJSON(r, &change); err != nil {
		return err
	}
	if err := a.sidecar.Update(r.PathValue("name"), change); err != nil {
		return err
	}
	return a.getDisk(w, r)
}

func (a *API) deleteDisk(w http.ResponseWriter, r *http.Request) error {
	var how Removal
	switches := map[string]*bool{"force": &how.Force, "permanent": &how.Permanent}
	for key, values := range r.URL.Query() {
		on, err := strconv.ParseBool(values[0])
		if err != nil || switches[key] == nil {
			return CodeBadRequest.Errorf("the query %.40s=%.40s is not known; write force=true or permanent=true", key, values[0])
		}
		*switches[key] = on
	}
	ctx, cancel := context.WithTimeout(r.Context(), callTime)
	defer cancel()
	err := a.sidecar.Remove(ctx, r.PathValue("name"), how)
	if err == nil {
		w.WriteHeader(http.StatusNoContent)
	}
	return err
}

// readJSON refuses a field that it does not know, which might have asked for something.
func readJSON(r *http.Request, v any) error {
	decoder := json.NewDecoder(r.Body)
	decoder.DisallowUnknownFields()
	err := decoder.Decode(v)
	if err == nil && decoder.More() {
		err = errors.New("text follows the JSON")
	}
	if err != nil {
		return CodeBadRequest.Errorf("the sidecar does not understand the request (%v); correct it, or use the same version to send it", err)
	}
	return nil
}

func writeJSON(w http.ResponseWriter, status int, v any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(v)
}
