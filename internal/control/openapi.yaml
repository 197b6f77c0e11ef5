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
    Event:
      type: object
      required: [time, type, disk]
      properties:
        time: {type: string, format: date-time}
        type:
          type: string
          enum: [state, added, changed, removed]
          description: |
            A state event follows within 250 ms when a disk's state, health, size or paths, its
            VM's state or its right to write has changed. A shorter blip may be missed.
        disk: {type: string}
        status: {$ref: "#/components/schemas/Status"}
    Error:
      type: object
      required: [code, message, retry]
      properties:
        code:
          type: string
          enum: [bad_request, not_found, invalid, conflict, too_many, in_use, unreachable, start_failed, busy, not_stored]
        message: {type: string, description: "The cause and the cure, for a person. Its words may change."}
        retry: {type: boolean, description: Whether the same call may succeed later}
