package control

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/pprof"
	"path/filepath"
	"sync"
	"time"

	"go.uber.org/zap"
)

const (
	// requestTime is what a client has to send its request.
	requestTime = 15 * time.Second
	// answerTime is what it then has to take the answer. A profile adds its own length.
	answerTime = 30 * time.Second
)

// Change is what to alter in a running disk. Empty fields alter nothing.
type Change struct {
	Limits      map[string]string `json:"limits,omitempty"` // as their flags take them
	LogLevel    string            `json:"log_level,omitempty"`
	AddPaths    []string          `json:"add_paths,omitempty"` // target URLs
	RemovePaths []string          `json:"remove_paths,omitempty"`
	Reload      bool              `json:"reload,omitempty"` // of the settings file, before the rest
	// Permanent keeps the disk as it then is, across restarts and reboots.
	Permanent bool `json:"permanent,omitempty"`
}

// ServedDisk is what a disk's own control socket shows and steers.
type ServedDisk interface {
	// Status has been through [Status.Complete].
	Status() Status
	Apply(Change) error
}

// Server answers on one control socket, or on the metrics port.
type Server struct {
	http    *http.Server
	address net.Addr
	serving sync.WaitGroup
	release func()
}

// Start serves the control socket that lies beside a disk's vhost-user socket. It has the
// routes of that disk, and the API of the whole sidecar.
func Start(socket string, disk ServedDisk, api http.Handler, log *zap.Logger) (*Server, error) {
	mux := sharedRoutes(api, func() []Status { return []Status{disk.Status()} })
	mux.HandleFunc("GET /status", func(w http.ResponseWriter, _ *http.Request) { writeJSON(w, http.StatusOK, disk.Status()) })
	mux.HandleFunc("POST /settings", func(w http.ResponseWriter, r *http.Request) {
		var change Change
		if err := readJSON(r, &change); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
		} else if err := disk.Apply(change); err != nil {
			http.Error(w, err.Error(), http.StatusUnprocessableEntity)
		} else {
			writeJSON(w, http.StatusOK, disk.Status())
		}
	})
	return serveSocket(socket+Suffix, mux, log)
}

// StartAPI serves the control socket of a sidecar itself.
func StartAPI(path string, api http.Handler, disks func() []Status, log *zap.Logger) (*Server, error) {
	return serveSocket(path, sharedRoutes(api, disks), log)
}

func sharedRoutes(api http.Handler, disks func() []Status) *http.ServeMux {
	mux := http.NewServeMux()
	mux.Handle("/v1/", api)
	mux.Handle("GET /metrics", metricsHandler(disks))
	mux.Handle("/debug/pprof/", profiles())
	return mux
}

func serveSocket(path string, handler http.Handler, log *zap.Logger) (*Server, error) {
	absolute, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	l, release, err := Listen(absolute)
	if err != nil {
		return nil, fmt.Errorf("control socket %s: %w", path, err)
	}
	return serve(l, release, handler, log), nil
}

// profiles serves one timed profile at a time: each may hold its connection for as long as its client asks.
func profiles() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("/debug/pprof/", pprof.Index)
	mux.HandleFunc("/debug/pprof/profile", pprof.Profile)
	mux.HandleFunc("/debug/pprof/symbol", pprof.Symbol)
	mux.HandleFunc("/debug/pprof/trace", pprof.Trace)
	var busy sync.Mutex
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// One that is not timed, such as a dump of the goroutines, ends at once.
		if r.URL.Query().Has("seconds") || r.Method != http.MethodGet || r.URL.Path == "/debug/pprof/profile" || r.URL.Path == "/debug/pprof/trace" {
			if !busy.TryLock() {
				http.Error(w, "another profile is being taken; try again when it has ended", http.StatusServiceUnavailable)
				return
			}
			defer busy.Unlock()
		}
		mux.ServeHTTP(w, r)
	})
}

func serve(l net.Listener, release func(), handler http.Handler, log *zap.Logger) *Server {
	errorLog, _ := zap.NewStdLogAt(log, zap.WarnLevel)
	s := &Server{address: l.Addr(), release: sync.OnceFunc(release), http: &http.Server{
		Handler:        wholeRequests(handler),
		ConnContext:    withClient,
		ErrorLog:       errorLog,
		ReadTimeout:    requestTime,
		WriteTimeout:   answerTime,
		MaxHeaderBytes: 16 << 10,
	}}
	s.http.SetKeepAlivesEnabled(false)
	s.serving.Go(func() {
		if err := s.http.Serve(&cappedListener{Listener: l, limit: clientLimit()}); !errors.Is(err, http.ErrServerClosed) {
			log.Error("stopped answering", zap.Stringer("address", s.address), zap.Error(err))
		}
	})
	return s
}

// Addr is where the server listens.
func (s *Server) Addr() net.Addr { return s.address }

// Close removes the socket, and ends every call and stream.
func (s *Server) Close() {
	s.StopListening()
	_ = s.http.Close()
}

// StopListening removes the socket, and lets the calls that are under way end.
func (s *Server) StopListening() {
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	_ = s.http.Shutdown(ended)
	s.serving.Wait()
	s.release()
}
