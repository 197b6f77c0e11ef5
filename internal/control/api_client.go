package control

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"
)

// retryDelay is the pause before a client repeats a call that found the sidecar busy.
const retryDelay = 200 * time.Millisecond

// Info describes the sidecar.
func (c *Client) Info(ctx context.Context) (info SidecarInfo, err error) {
	err = c.callAPI(ctx, http.MethodGet, "/v1/sidecar", nil, &info)
	return info, err
}

// ChangeSidecar reloads the sidecar's settings, or sets its log level.
func (c *Client) ChangeSidecar(ctx context.Context, change SidecarChange) (info SidecarInfo, err error) {
	err = c.callAPI(ctx, http.MethodPatch, "/v1/sidecar", change, &info)
	return info, err
}

// Disks lists the sidecar's disks.
func (c *Client) Disks(ctx context.Context) (disks []DiskInfo, err error) {
	err = c.callAPI(ctx, http.MethodGet, "/v1/disks", nil, &disks)
	return disks, err
}

// Disk describes one.
func (c *Client) Disk(ctx context.Context, name string) (info DiskInfo, err error) {
	err = c.callAPI(ctx, http.MethodGet, diskRoute(name), nil, &info)
	return info, err
}

// Add adds a disk, and waits until it has started.
func (c *Client) Add(ctx context.Context, name string, disk NewDisk) (info DiskInfo, err error) {
	err = c.callUntilDone(ctx, http.MethodPut, diskRoute(name), disk, &info)
	return info, err
}

// Update changes a disk.
func (c *Client) Update(ctx context.Context, name string, change Change) (info DiskInfo, err error) {
	err = c.callAPI(ctx, http.MethodPatch, diskRoute(name), change, &info)
	return info, err
}

// Remove removes a disk, and waits until it has stopped. One that is not there is no error.
func (c *Client) Remove(ctx context.Context, name string, how Removal) error {
	return c.callUntilDone(ctx, http.MethodDelete, fmt.Sprintf("%s?force=%t&permanent=%t", diskRoute(name), how.Force, how.Permanent), nil, nil)
}

// Events calls each for every event, until that fails, ctx ends or the stream does.
func (c *Client) Events(ctx context.Context, each func(Event) error) error {
	response, err := c.send(ctx, http.MethodGet, "/v1/events", nil)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return c.refusal(response)
	}
	for decoder := json.NewDecoder(response.Body); err == nil; {
		var event Event
		if decoder.Decode(&event) != nil {
			return cmp.Or(ctx.Err(), errors.New("the event stream has ended, because the sidecar did or this reader fell behind; open it again"))
		}
		err = each(event)
	}
	return err
}

func diskRoute(name string) string { return "/v1/disks/" + escape(name) }

// escape takes dots too, or the name .. would lead to another route.
func escape(name string) string { return strings.ReplaceAll(url.PathEscape(name), ".", "%2E") }

// callUntilDone repeats a call for as long as its work is under way.
func (c *Client) callUntilDone(ctx context.Context, method, path string, body, answer any) error {
	for {
		limited, cancel := context.WithTimeout(ctx, callTime+Timeout)
		err := c.callAPI(limited, method, path, body, answer)
		if cancel(); CodeOf(err) != CodeBusy {
			return err
		}
		select {
		case <-ctx.Done():
			return err
		case <-time.After(retryDelay):
		}
	}
}

func (c *Client) callAPI(ctx context.Context, method, path string, body, answer any) (err error) {
	var data []byte
	if body != nil {
		if data, err = json.Marshal(body); err != nil {
			return err
		}
	}
	ctx, cancel := withPatience(ctx)
	defer cancel()
	response, err := c.send(ctx, method, path, data)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	switch {
	case response.StatusCode >= http.StatusMultipleChoices:
		return c.refusal(response)
	case answer == nil:
		return nil
	}
	if err := json.NewDecoder(io.LimitReader(response.Body, maxAnswer)).Decode(answer); err != nil {
		return c.explain(err)
	}
	return nil
}

func (c *Client) refusal(response *http.Response) error {
	var body errorBody
	if json.NewDecoder(io.LimitReader(response.Body, maxAnswer)).Decode(&body) != nil || body.Error == nil {
		return fmt.Errorf("the sidecar on %s does not know this call (%s); restart it, so that it runs this version", c.socket, response.Status)
	}
	body.Error.Message = Printable(body.Error.Message)
	return body.Error
}
