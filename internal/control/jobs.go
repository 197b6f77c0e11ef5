package control

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
)

// The values of [Job.Kind].
const (
	KindBackup = "backup"
	KindMove   = "move"
)

// The values of [Job.State].
const (
	JobRunning  = "running"
	JobDone     = "done"
	JobFailed   = "failed"
	JobCanceled = "canceled"
)

// The values of [Job.Phase].
const (
	PhaseStarting  = "starting"
	PhaseServing   = "serving"
	PhaseChecking  = "checking"
	PhaseCopying   = "copying"
	PhaseSwitching = "switching"
)

// Job is a backup or a move.
type Job struct {
	ID           string   `json:"id" doc:"As its client chose it"`
	Kind         string   `json:"kind" doc:"backup or move"`
	Disks        []string `json:"disks" doc:"The names of its disks"`
	State        string   `json:"state" doc:"One of running, done, failed, canceled"`
	Phase        string   `json:"phase" doc:"Where it is, or was at its end: starting, then serving for a backup, or checking, copying and switching for a move"`
	Error        string   `json:"error" doc:"Why it failed"`
	DoneBytes    uint64   `json:"done_bytes" doc:"Bytes that NBD clients have read, or that a move has checked or copied in this phase"`
	TotalBytes   uint64   `json:"total_bytes" doc:"Size of the backup's disks, or of the move's destination"`
	Rate         uint64   `json:"rate" doc:"Its limit in bytes per second; 0 for none"`
	Seconds      float64  `json:"seconds" doc:"Time for which it has run"`
	PauseSeconds float64  `json:"pause_seconds" doc:"Time for which the guest's requests were held at a backup's instant, or at a move's switch-over"`

	Socket       string `json:"socket" doc:"Where a backup serves NBD"`
	Note         string `json:"note" doc:"The client's own text. The backup command keeps the path of --nbd here"`
	Checkpoint   string `json:"checkpoint" doc:"The checkpoint that a backup makes"`
	Since        string `json:"since" doc:"The checkpoint whose map a backup serves"`
	ScratchBytes uint64 `json:"scratch_bytes" doc:"Old data that a backup has copied aside"`
	Target       string `json:"target" doc:"The first URL, or the file, of a move's destination"`
}

// The values of [Checkpoint.State].
const (
	CheckpointPending     = "pending"
	CheckpointValid       = "valid"
	CheckpointUnconfirmed = "unconfirmed"
	CheckpointBroken      = "broken"
)

// Checkpoint is a changed-block map.
type Checkpoint struct {
	Name         string  `json:"name" doc:"As --since takes it"`
	State        string  `json:"state" doc:"One of pending (its backup runs), valid, unconfirmed (its VM has not reconnected yet), broken"`
	Reason       string  `json:"reason" doc:"Why it is broken"`
	UnixSeconds  float64 `json:"unix_seconds" doc:"When it was made"`
	ChangedBytes uint64  `json:"changed_bytes" doc:"Size of the chunks that were written since"`
}

// NewJob has one of its fields.
type NewJob struct {
	Backup *NewBackup `json:"backup,omitempty"`
	Move   *NewMove   `json:"move,omitempty"`
}

// NewBackup asks for the disks as they are at one instant.
type NewBackup struct {
	Disks        []string `json:"disks"`
	Checkpoint   string   `json:"checkpoint,omitempty"`
	Since        string   `json:"since,omitempty"`
	ScratchDir   string   `json:"scratch_dir,omitempty"`
	ScratchLimit uint64   `json:"scratch_limit,omitempty"`
	IdleSeconds  float64  `json:"idle_seconds,omitempty"`
	Rate         uint64   `json:"rate,omitempty"`
	Note         string   `json:"note,omitempty"`
}

// NewMove asks for a disk to be moved to Targets or to File.
type NewMove struct {
	Disk    string   `json:"disk"`
	Targets []string `json:"targets,omitempty"`
	File    string   `json:"file,omitempty"`
	Force   bool     `json:"force,omitempty"`
	Rate    uint64   `json:"rate,omitempty"`
}

// JobChange is what to alter in a job. Empty fields alter nothing.
type JobChange struct {
	Rate   *uint64 `json:"rate,omitempty"`
	Finish bool    `json:"finish,omitempty"` // a backup, whose client has all that it needs
}

// Jobs is the part of [Sidecar] that runs jobs.
type Jobs interface {
	Jobs() []Job
	Job(id string) (Job, error)
	// StartJob returns once a backup serves, or a move has begun.
	StartJob(ctx context.Context, id string, job NewJob) (created bool, err error)
	ChangeJob(ctx context.Context, id string, change JobChange) error
	// CancelJob returns once the job has ended, in whatever way.
	CancelJob(ctx context.Context, id string) error
	RemoveCheckpoint(disk, name string) error
}

func (a *API) getJobs(w http.ResponseWriter, _ *http.Request) error {
	writeJSON(w, http.StatusOK, append([]Job{}, a.sidecar.Jobs()...))
	return nil
}

// onJob makes a route of a call, and answers with the job as it is afterwards.
func (a *API) onJob(call func(ctx context.Context, id string, r *http.Request) (created bool, err error)) route {
	return func(w http.ResponseWriter, r *http.Request) error {
		ctx, cancel := context.WithTimeout(r.Context(), callTime)
		defer cancel()
		created, err := call(ctx, r.PathValue("id"), r)
		if err != nil {
			return err
		}
		job, err := a.sidecar.Job(r.PathValue("id"))
		if err == nil {
			writeJSON(w, map[bool]int{false: http.StatusOK, true: http.StatusCreated}[created], job)
		}
		return err
	}
}

func getJob(context.Context, string, *http.Request) (bool, error) { return false, nil }

func (a *API) putJob(ctx context.Context, id string, r *http.Request) (bool, error) {
	var job NewJob
	if err := readJSON(r, &job); err != nil {
		return false, err
	}
	return a.sidecar.StartJob(ctx, id, job)
}

func (a *API) patchJob(ctx context.Context, id string, r *http.Request) (bool, error) {
	var change JobChange
	if err := readJSON(r, &change); err != nil {
		return false, err
	}
	return false, a.sidecar.ChangeJob(ctx, id, change)
}

func (a *API) deleteJob(ctx context.Context, id string, _ *http.Request) (bool, error) {
	return false, a.sidecar.CancelJob(ctx, id)
}

func (a *API) deleteCheckpoint(w http.ResponseWriter, r *http.Request) error {
	err := a.sidecar.RemoveCheckpoint(r.PathValue("name"), r.PathValue("checkpoint"))
	if err == nil {
		w.WriteHeader(http.StatusNoContent)
	}
	return err
}

func jobRoute(id string) string { return "/v1/jobs/" + escape(id) }

// Job describes one job.
func (c *Client) Job(ctx context.Context, id string) (job Job, err error) {
	err = c.callAPI(ctx, http.MethodGet, jobRoute(id), nil, &job)
	return job, err
}

// StartJob waits until a backup serves, or a move has begun.
func (c *Client) StartJob(ctx context.Context, id string, want NewJob) (job Job, err error) {
	err = c.callUntilDone(ctx, http.MethodPut, jobRoute(id), want, &job)
	return job, err
}

// ChangeJob sets a job's rate, or finishes a backup.
func (c *Client) ChangeJob(ctx context.Context, id string, change JobChange) (job Job, err error) {
	err = c.callUntilDone(ctx, http.MethodPatch, jobRoute(id), change, &job)
	return job, err
}

// CancelJob waits until the job has ended. A move that is switching over may still be done.
func (c *Client) CancelJob(ctx context.Context, id string) (job Job, err error) {
	err = c.callUntilDone(ctx, http.MethodDelete, jobRoute(id), nil, &job)
	return job, err
}

// RemoveCheckpoint does nothing if the disk has no such checkpoint.
func (c *Client) RemoveCheckpoint(ctx context.Context, disk, name string) error {
	return c.callAPI(ctx, http.MethodDelete, diskRoute(disk)+"/checkpoints/"+escape(name), nil, nil)
}

// LastJob is the disk's newest job of a kind, or of any if kind is empty.
func (s *Status) LastJob(kind string) (job Job, found bool) {
	for _, job := range slices.Backward(s.Jobs) {
		if job.Kind == cmp.Or(kind, job.Kind) {
			return job, true
		}
	}
	return job, false
}

// Err is nil unless the job has failed.
func (j Job) Err() error {
	if j.State != JobFailed {
		return nil
	}
	return fmt.Errorf("the %s failed: %s", j.Kind, Printable(j.Error))
}

// Progress is from 0 to 1.
func (j Job) Progress() float64 { return min(float64(j.DoneBytes)/float64(max(j.TotalBytes, 1)), 1) }

func (j Job) String() string {
	text := j.Kind
	if j.Target != "" {
		text += " to " + j.Target
	}
	switch {
	case j.State == JobFailed:
		return text + " failed: " + j.Error
	case j.State != JobRunning:
		return text + " " + j.State + " after " + seconds(j.Seconds)
	case j.Phase == PhaseStarting:
		return text + ": " + j.Phase
	}
	text += fmt.Sprintf(": %s, %s of %s", j.Phase, units.FormatSize(j.DoneBytes), units.FormatSize(j.TotalBytes))
	if j.Rate > 0 {
		text += ", at most " + units.FormatRate(float64(j.Rate))
	}
	if j.Kind == KindBackup {
		text += fmt.Sprintf(", %s copied aside, on %s", units.FormatSize(j.ScratchBytes), cmp.Or(j.Note, j.Socket))
	}
	return text
}

func (s *Status) describeJobs() (lines []string) {
	for _, job := range s.Jobs {
		lines = append(lines, job.String())
	}
	if s.SettingsOutdated {
		lines = append(lines, "the disk was moved, and its settings still name the old volume; change them to "+s.Target)
	}
	return lines
}

// DescribeCheckpoints has a line for each, and one on what their maps rely on.
func (s *Status) DescribeCheckpoints() (lines []string) {
	for _, c := range s.Checkpoints {
		text := fmt.Sprintf("%s, %s changed since %s", c.State, units.FormatSize(c.ChangedBytes), time.Unix(int64(c.UnixSeconds), 0).Format(time.DateTime))
		if c.State == CheckpointBroken {
			text = "broken, because " + c.Reason + "; take a full backup"
		}
		lines = append(lines, c.Name+": "+text)
	}
	if s.Writer.Protection == ProtectionLock && slices.ContainsFunc(s.Checkpoints, func(c Checkpoint) bool { return c.State != CheckpointBroken }) {
		lines = append(lines, "without reservations they trust this host's lock while the same VM process stays attached, and would miss another host's writes")
	}
	return lines
}
