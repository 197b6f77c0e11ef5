package control

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/pprof"
	"os"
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

// Change is what to alter in a running sidecar. Empty fields alter nothing.
type Change struct {
	Limits      map[string]string `json:"limits,omitempty"` // as their flags take them
	LogLevel    string            `json:"log_level,omitempty"`
	AddPaths    []string          `json:"add_paths,omitempty"` // target URLs
	RemovePaths []string          `json:"remove_paths,omitempty"`
	Reload      bool              `json:"reload,omitempty"` // of the settings file, before the rest
}

// Sidecar is what the control socket shows and steers.
type Sidecar interface {
	// Status need not fill in the process, its health, or empty lists.
	Status() Status
	// Apply is never called concurrently.
	Apply(Change) error
}

// Server serves the control socket, and metrics on a TCP port if asked to.
type Server struct {
	sidecar Sidecar
	socket  string
	log     *zap.Logger
	started time.Time
	metrics http.Handler
	release func()

	changing sync.Mutex
	closed   bool
	servers  []*http.Server
	serving  sync.WaitGroup
}

// Start serves the control socket that belongs to a vhost-user socket. With no
// socket named there is none, and the server is good for metrics only.
func Start(socket string, sidecar Sidecar, log *zap.Logger) (*Server, error) {
	s := &Server{sidecar: sidecar, log: log, started: time.Now(), release: func() {}}
	s.metrics = metricsHandler(s.status)
	if socket == "" {
		return s, nil
	}
	var err error
	if s.socket, err = filepath.Abs(socket); err != nil {
		return nil, err
	}
	l, release, err := listen(s.socket + Suffix)
	if err != nil {
		return nil, fmt.Errorf("control socket %s: %w", socket+Suffix, err)
	}
	s.release = release

	mux := http.NewServeMux()
	mux.HandleFunc("GET /status", s.getStatus)
	mux.HandleFunc("POST /settings", s.postSettings)
	mux.Handle("GET /metrics", s.metrics)
	mux.Handle("/debug/pprof/", profiles())
	s.serve(l, mux)
	return s, nil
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

func (s *Server) serve(l net.Listener, handler http.Handler) {
	errorLog, _ := zap.NewStdLogAt(s.log, zap.WarnLevel)
	server := &http.Server{
		Handler:        wholeRequests(handler),
		ConnContext:    withClient,
		ErrorLog:       errorLog,
		ReadTimeout:    requestTime,
		WriteTimeout:   answerTime,
		MaxHeaderBytes: 16 << 10,
	}
	server.SetKeepAlivesEnabled(false)
	l = &cappedListener{Listener: l, limit: clientLimit()}
	s.servers = append(s.servers, server)
	s.serving.Go(func() {
		if err := server.Serve(l); !errors.Is(err, http.ErrServerClosed) {
			s.log.Error("stopped answering", zap.Stringer("address", l.Addr()), zap.Error(err))
		}
	})
}

// Close removes the control socket, and waits for a change that is under way.
func (s *Server) Close() {
	for _, server := range s.servers {
		_ = server.Close()
	}
	s.serving.Wait()
	s.changing.Lock()
	defer s.changing.Unlock()
	s.closed = true
	s.release()
}

// Apply makes a change, in turn with those from the control socket.
func (s *Server) Apply(change Change) error {
	s.changing.Lock()
	defer s.changing.Unlock()
	if s.closed {
		return errors.New("the sidecar is exiting; send the change to the next one")
	}
	return s.sidecar.Apply(change)
}

func (s *Server) status() Status {
	status := s.sidecar.Status()
	status.Socket, status.PID, status.UptimeSeconds = s.socket, os.Getpid(), time.Since(s.started).Seconds()
	status.complete()
	return status
}

func (s *Server) getStatus(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(s.status())
}

func (s *Server) postSettings(w http.ResponseWriter, r *http.Request) {
	var change Change
	decoder := json.NewDecoder(r.Body)
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&change); err != nil {
		http.Error(w, fmt.Sprintf("the sidecar does not understand the change (%v); use the same version to send it", err), http.StatusBadRequest)
		return
	}
	if err := s.Apply(change); err != nil {
		http.Error(w, err.Error(), http.StatusUnprocessableEntity)
		return
	}
	s.getStatus(w, r)
}
