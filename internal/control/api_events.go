package control

import (
	"encoding/json"
	"fmt"
	"net/http"
	"time"
)

const (
	// maxStreams leaves most of a listener's connections to calls.
	maxStreams = 8
	// streamBacklog is how many events a reader may fall behind before its stream ends.
	streamBacklog = 256
	// stateInterval is how often a stream looks at the disks' conditions.
	stateInterval = 250 * time.Millisecond
)

// Publish tells every stream that a disk was added, changed or removed. It never blocks.
func (a *API) Publish(kind, disk string) { a.publish(Event{Time: time.Now(), Type: kind, Disk: disk}) }

// PublishJob is Publish for each of a job's disks.
func (a *API) PublishJob(job Job) {
	for _, disk := range job.Disks {
		a.publish(Event{Time: time.Now(), Type: EventJob, Disk: disk, Job: &job})
	}
}

func (a *API) publish(event Event) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for stream := range a.streams {
		select {
		case stream <- event:
		default: // ending it shows the reader that it has missed something
			delete(a.streams, stream)
			close(stream)
		}
	}
}

func (a *API) subscribe() (stream chan Event, cancel func(), err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if most := min(maxStreams, clientLimit()/2); len(a.streams) >= most {
		return nil, nil, CodeBusy.Errorf("%d event streams are open, which is the most; close one", most)
	}
	stream = make(chan Event, streamBacklog)
	a.streams[stream] = struct{}{}
	return stream, func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		delete(a.streams, stream)
	}, nil
}

func (a *API) getEvents(w http.ResponseWriter, r *http.Request) error {
	stream, cancel, err := a.subscribe()
	if err != nil {
		return err
	}
	defer cancel()
	w.Header().Set("Content-Type", "application/x-ndjson")
	tick := time.NewTicker(stateInterval)
	defer tick.Stop()
	conditions := map[string]string{}
	for events := a.stateEvents(conditions); sendEvents(w, r, events); {
		select {
		case event, open := <-stream:
			if !open {
				return nil
			}
			if events = []Event{event}; event.Type == EventAdded || event.Type == EventRemoved {
				delete(conditions, event.Disk)
			}
		case <-tick.C:
			if events = nil; len(stream) == 0 { // a disk's state follows its addition
				events = a.stateEvents(conditions)
			}
		case <-r.Context().Done():
			return nil
		}
	}
	return nil
}

func sendEvents(w http.ResponseWriter, r *http.Request, events []Event) (sent bool) {
	controller := http.NewResponseController(w)
	_ = controller.SetWriteDeadline(time.Now().Add(answerTime))
	for _, event := range events {
		_ = json.NewEncoder(w).Encode(event)
	}
	defer keepPlace(r)
	return controller.Flush() == nil
}

// stateEvents has an event for each disk whose condition is not the one last reported.
func (a *API) stateEvents(reported map[string]string) (events []Event) {
	for _, disk := range a.sidecar.Disks() {
		if now := disk.Status.condition(); reported[disk.Name] != now {
			reported[disk.Name] = now
			disk.Status.DropHistograms()
			events = append(events, Event{Time: time.Now(), Type: EventState, Disk: disk.Name, Status: &disk.Status})
		}
	}
	return events
}

// condition changes with what a control plane acts on, and not with counters or ages.
func (s *Status) condition() string {
	text := fmt.Sprintln(s.State, s.Healthy, s.FrontEnd.State, s.FrontEnd.Migrating, s.Writer.State, s.Disk.Size)
	for _, p := range s.Paths {
		text += fmt.Sprintln(p.Transport, p.Address, p.State, p.ANA)
	}
	for _, c := range s.Checkpoints {
		text += fmt.Sprintln(c.Name, c.State)
	}
	return text
}
