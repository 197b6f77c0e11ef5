openapi: 3.0.3
info:
  title: vhost-blk-rdma control API
  version: "1"
  description: |
    HTTP and JSON on a Unix socket that only the sidecar's user and root can use. Every
    control socket of a sidecar serves all routes under /v1/. Repeating a call changes
    nothing more. Later versions may add routes, fields, event types and error codes.
paths:
  /v1/sidecar:
    get:
      operationId: getSidecar
      summary: Describe the process
      responses:
        "200": {$ref: "#/components/responses/Sidecar"}
        default: {$ref: "#/components/responses/Error"}
    patch:
      operationId: changeSidecar
      summary: Reload the settings file, or set the log level
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/SidecarChange"}
      responses:
        "200": {$ref: "#/components/responses/Sidecar"}
        default: {$ref: "#/components/responses/Error"}
  /v1/disks:
    get:
      operationId: listDisks
      summary: List the disks
      responses:
        "200":
          description: Every disk, including those that cannot start
          content:
            application/json:
              schema:
                type: array
                items: {$ref: "#/components/schemas/Disk"}
        default: {$ref: "#/components/responses/Error"}
  /v1/disks/{name}:
    parameters:
      - name: name
        in: path
        required: true
        description: Up to 64 letters, digits, hyphens, underscores and dots
        schema: {type: string}
    get:
      operationId: getDisk
      summary: Describe one disk
      responses:
        "200": {$ref: "#/components/responses/Disk"}
        default: {$ref: "#/components/responses/Error"}
    put:
      operationId: addDisk
      summary: Add a disk
      description: |
        Answers 201 once the disk can serve and the next process would serve it too, or 200
        if the disk is there already with the same settings. A disk that cannot start is not
        added, unless connect-later is set. After 20 seconds the answer is the error busy;
        the start goes on, and the same call waits for it again.
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/NewDisk"}
      responses:
        "200": {$ref: "#/components/responses/Disk"}
        "201": {$ref: "#/components/responses/Disk"}
        default: {$ref: "#/components/responses/Error"}
    patch:
      operationId: changeDisk
      summary: Change a disk's limits or paths
      description: Adding a path that the disk has, or removing one that it lacks, is no error.
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Change"}
      responses:
        "200": {$ref: "#/components/responses/Disk"}
        default: {$ref: "#/components/responses/Error"}
    delete:
      operationId: removeDisk
      summary: Remove a disk
      description: The volume's data and the disk's state file stay.
      parameters:
        - name: force
          in: query
          description: Remove it even if a VM is attached, whose requests then hang
          schema: {type: boolean}
        - name: permanent
          in: query
          description: Keep a disk of the settings file away until its section is edited
          schema: {type: boolean}
      responses:
        "204": {description: "The disk has stopped, or was not there"}
        default: {$ref: "#/components/responses/Error"}
  /v1/disks/{name}/checkpoints/{checkpoint}:
    delete:
      operationId: removeCheckpoint
      summary: Remove a checkpoint
      description: A disk's status lists them. The others stay complete.
      parameters:
        - {name: name, in: path, required: true, schema: {type: string}}
        - {name: checkpoint, in: path, required: true, schema: {type: string}}
      responses:
        "204": {description: "The checkpoint is gone, or was not there"}
        default: {$ref: "#/components/responses/Error"}
  /v1/jobs:
    get:
      operationId: listJobs
      summary: List the backups and moves
      responses:
        "200":
          description: Those that run, and the last 128 or so that have ended in this process, oldest first
          content:
            application/json:
              schema:
                type: array
                items: {$ref: "#/components/schemas/Job"}
        default: {$ref: "#/components/responses/Error"}
  /v1/jobs/{id}:
    parameters:
      - name: id
        in: path
        required: true
        description: Chosen by the client, from up to 64 letters, digits, hyphens, underscores and dots
        schema: {type: string}
    get:
      operationId: getJob
      summary: Describe one job
      description: A job does not outlive its process. A backup that is not found has failed. After a move, the disk's status says where it is.
      responses:
        "200": {$ref: "#/components/responses/Job"}
        default: {$ref: "#/components/responses/Error"}
    put:
      operationId: startJob
      summary: Start a backup or a move
      description: |
        Answers 201 once a backup serves NBD or a move has begun, or 200 if the same job exists.
        A disk has one job at a time. The error busy asks for the same call again; no_checkpoint
        asks for a full backup. A move edits neither the settings file nor libvirt's metadata.
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/NewJob"}
      responses:
        "200": {$ref: "#/components/responses/Job"}
        "201": {$ref: "#/components/responses/Job"}
        default: {$ref: "#/components/responses/Error"}
    patch:
      operationId: changeJob
      summary: Set a job's rate, or finish a backup
      description: A backup can be trusted only if its state is done afterwards.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties:
                rate: {type: integer, minimum: 0, description: "Bytes a second, or 0 for no limit"}
                finish: {type: boolean}
      responses:
        "200": {$ref: "#/components/responses/Job"}
        default: {$ref: "#/components/responses/Error"}
    delete:
      operationId: cancelJob
      summary: Cancel a job
      description: Answers once the job has ended. A move that was switching over is done all the same.
      responses:
        "200": {$ref: "#/components/responses/Job"}
        default: {$ref: "#/components/responses/Error"}
  /v1/events:
    get:
      operationId: streamEvents
      summary: Stream events
      description: |
        One Event on each line. A stream starts with a state event for each disk. It ends when
        the sidecar does, or when its reader is 256 events or 30 seconds behind; open it again.
        At most 8 streams are open at once.
      responses:
        "200":
          description: The stream
          content:
            application/x-ndjson:
              schema: {$ref: "#/components/schemas/Event"}
        default: {$ref: "#/components/responses/Error"}
  /v1/openapi.yaml:
    get:
      operationId: getOpenAPI
      summary: This description
      responses:
        "200":
          description: The description that belongs to the running version
          content:
            application/yaml: {}
  /status:
    get:
      operationId: getStatus
      summary: The status of the disk whose control socket this is
      responses:
        "200": {$ref: "#/components/responses/Status"}
  /settings:
    post:
      operationId: applyChange
      summary: Change the disk whose control socket this is
      description: Like changeDisk, but a path that is there already, or is not there, is an error.
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Change"}
      responses:
        "200": {$ref: "#/components/responses/Status"}
        "400": {$ref: "#/components/responses/Text"}
        "422": {$ref: "#/components/responses/Text"}
  /metrics:
    get:
      operationId: getMetrics
      summary: Prometheus metrics; of one disk on its own control socket, and of all on the sidecar's
      responses:
        "200": {$ref: "#/components/responses/Text"}
components:
  responses:
    Sidecar:
      description: The process
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Sidecar"}
    Disk:
      description: The disk
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Disk"}
    Job:
      description: The job
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Job"}
    Status:
      description: The disk's status
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Status"}
    Text:
      description: Plain text
      content:
        text/plain:
          schema: {type: string}
    Error:
      description: The call failed
      content:
        application/json:
          schema:
            type: object
            required: [error]
            properties:
              error: {$ref: "#/components/schemas/Error"}
  schemas:
    Sidecar:
      type: object
      required: [name, pid, version, log_level, disks, max_disks]
      properties:
        name: {type: string}
        pid: {type: integer}
        version: {type: string}
        log_level: {type: string}
        disks: {type: integer}
        max_disks: {type: integer}
        settings_file: {type: string, description: "An absolute path, or empty"}
    SidecarChange:
      type: object
      additionalProperties: false
      properties:
        reload: {type: boolean, description: Apply the edits of the settings file first}
        log_level: {type: string, description: "debug, info, warn or error"}
        permanent: {type: boolean, description: Keep the log level across restarts and reboots}
    Disk:
      type: object
      required: [name, socket, origin, permanent, settings, status]
      properties:
        name: {type: string}
        socket: {type: string, description: Where the VM connects}
        origin: {type: string, enum: [settings, api]}
        permanent: {type: boolean, description: Whether the disk would be as it is now after a reboot of the host}
        settings:
          type: object
          description: Its own settings as they were given, without the defaults and without later changes
          additionalProperties:
            type: array
            items: {type: string}
        status: {$ref: "#/components/schemas/Status"}
    NewDisk:
      type: object
      required: [settings]
      additionalProperties: false
      properties:
        settings:
          type: object
          description: The keys of a [disk NAME] section. One of target and blk-file is needed.
          example: {target: "nvme+rdma://192.0.2.1/nqn.2026-01.com.example:vm1", read-only: true}
          additionalProperties:
            oneOf:
              - {type: string}
              - {type: number}
              - {type: boolean}
              - {type: array, items: {type: string}}
        permanent: {type: boolean, description: Keep the disk across reboots}
    Change:
      type: object
      additionalProperties: false
      properties:
        reload: {type: boolean, description: "Apply the edits of the settings file first, to the whole sidecar"}
        limits:
          type: object
          description: By the name of the limit's flag, with a value as that takes it, or off
          additionalProperties: {type: string}
        add_paths: {type: array, items: {type: string}}
        remove_paths: {type: array, items: {type: string}}
        log_level: {type: string, description: Of the whole sidecar}
        permanent: {type: boolean, description: "Keep the disk as it then is, earlier changes included, across restarts and reboots"}
    Status:
      type: object
      description: What status --json prints. The reference manual lists all its fields.
      required: [name, sidecar, socket, state, healthy, problems, start_error]
      properties:
        name: {type: string}
        sidecar: {type: string}
        socket: {type: string}
        state: {type: string, enum: [live, degraded, stuck, connecting, waiting, failed]}
        healthy: {type: boolean}
        problems: {type: array, items: {type: string}}
        start_error: {type: string}
    NewJob:
      type: object
      description: Either a backup or a move
      additionalProperties: false
      properties:
        backup:
          type: object
          required: [disks]
          additionalProperties: false
          properties:
            disks: {type: array, items: {type: string}, description: They share one instant and one NBD socket}
            checkpoint: {type: string, description: The name of a checkpoint to make at that instant}
            since: {type: string, description: "The checkpoint whose map to serve, as qemu:dirty-bitmap:NAME"}
            scratch_dir: {type: string, description: An absolute path; by default the folder of the first disk's state file}
            scratch_limit: {type: integer, minimum: 0, description: In bytes; by default half of the free space}
            idle_seconds: {type: number, description: Fail when no client has read for so long; by default 3600}
            rate: {type: integer, minimum: 0, description: Bytes a second}
            note: {type: string, description: The client's own text}
        move:
          type: object
          required: [disk]
          additionalProperties: false
          properties:
            disk: {type: string}
            targets: {type: array, items: {type: string}, description: The URLs of one volume}
            file: {type: string, description: "In place of those, an absolute path. A missing file is made."}
            force: {type: boolean, description: Overwrite a volume that holds data}
            rate: {type: integer, minimum: 0, description: Bytes a second}
    Job:
      type: object
      description: The reference manual lists all its fields, under the status field jobs.
      required: [id, kind, disks, state, phase, error, done_bytes, total_bytes]
      properties:
        id: {type: string}
        kind: {type: string, enum: [backup, move]}
        disks: {type: array, items: {type: string}}
        state: {type: string, enum: [running, done, failed, canceled]}
        phase: {type: string, enum: [starting, serving, checking, copying, switching]}
        error: {type: string}
        done_bytes: {type: integer}
        total_bytes: {type: integer}
        socket: {type: string, description: Where a backup serves NBD}
    Event:
      type: object
      required: [time, type, disk]
      properties:
        time: {type: string, format: date-time}
        type:
          type: string
          enum: [state, added, changed, removed, job]
          description: |
            A state event follows within 250 ms when a disk's state, health, size or paths, its
            VM's state, its right to write or its checkpoints have changed. A shorter blip may be
            missed. A job event comes for each of a job's disks when it starts, changes its phase or ends.
        disk: {type: string}
        status: {$ref: "#/components/schemas/Status"}
        job: {$ref: "#/components/schemas/Job"}
    Error:
      type: object
      required: [code, message, retry]
      properties:
        code:
          type: string
          enum: [bad_request, not_found, invalid, conflict, too_many, in_use, unreachable, start_failed, busy, not_stored, no_checkpoint]
        message: {type: string, description: "The cause and the cure, for a person. Its words may change."}
        retry: {type: boolean, description: Whether the same call may succeed later}
