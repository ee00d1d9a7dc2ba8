openapi: 3.1.0
info:
  title: tagserve
  description: >-
    Send an image and a tag, and get that model's answer. TensorFlow Serving's API is under /v1, and the Open Inference Protocol under /v2.
    If the server has API keys, send one with each request in the header "Authorization: Bearer KEY" or "X-API-Key: KEY".
servers: [{url: .}]
paths:
  /predict/{tag}:
    post:
      operationId: predict
      summary: One prediction per image, in order. Among several images, a bad one gets an error in its place.
      parameters:
        - &tag {name: tag, in: path, required: true, schema: {type: string}, description: The model's tag.}
        - {name: top_k, in: query, schema: {type: integer, minimum: 1, default: 5}, description: How many classes to return.}
        - {name: threshold, in: query, schema: {type: number}, description: The least score of a class or a box.}
        - {name: version, in: query, schema: {type: integer}, description: The version that must answer.}
        - {name: version_label, in: query, schema: {type: string}, description: "A version, by its label."}
        - {name: signature, in: query, schema: {type: string}, description: Another signature than the model's default.}
        - {name: raw, in: query, schema: {type: boolean, default: false}, description: Return the model's outputs as they are.}
        - {name: format, in: query, schema: {enum: [json, npy, npz], default: json}, description: "npy and npz return the raw outputs, one row per image."}
        - {name: preview, in: query, schema: {enum: [false, true, all], default: false}, description: "Add each image as the model received it; with all, also its upright original."}
        - {name: timeout, in: query, schema: {type: number, exclusiveMinimum: 0}, description: Seconds after which the request is dropped.}
        - {name: inputs, in: query, schema: {type: object}, example: {}, description: 'The model''s inputs beside the image, as in {"age": 54}.'}
      requestBody:
        required: true
        content:
          application/octet-stream:
            schema: {type: string, format: binary, description: "An image's bytes or a data URL, under any Content-Type or none."}
          multipart/form-data:
            schema:
              description: One or many files, under any field names.
              type: object
              properties: {image: {type: array, items: {type: string, format: binary}}}
          application/json:
            schema:
              description: '{"images": ["<base64>", ...]}'
              type: object
              required: [images]
              properties: {images: {type: array, minItems: 1, items: {type: string, contentEncoding: base64}}}
          application/x-npy:
            schema: {type: string, format: binary, description: "The model's only input, with its batch axis, fed untouched."}
          application/x-npz:
            schema: {type: string, format: binary, description: "Inputs by name, fed untouched."}
      responses:
        "200":
          description: The predictions. The Server-Timing header says where the time went.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Predictions"}
              example:
                model: animals
                version: 1
                predictions: [{classes: [{index: 285, label: Egyptian cat, score: 0.99}]}]
            application/x-npy: {schema: {type: string, format: binary}}
            application/x-npz: {schema: {type: string, format: binary}}
        "400": {description: "bad_request, bad_image, bad_tensor or unknown_signature.", content: &error {application/json: {schema: {$ref: "#/components/schemas/Failure"}}}}
        "401": {description: unauthenticated. The server needs an API key., content: *error}
        "404": {description: "unknown_model, unknown_version or unknown_label. The message lists those that exist.", content: *error}
        "409": {description: unknown_preprocessing. The message says how to settle it., content: *error}
        "413": {description: too_large. The message names the limit., content: *error}
        "429": {description: overloaded. Try again after Retry-After seconds., content: *error}
        "500": {description: model_error or internal., content: *error}
        "503": {description: "not_ready, load_failed or unavailable.", content: *error}
        "504": {description: deadline_exceeded., content: *error}
  /feedback/{tag}:
    post:
      operationId: feedback
      summary: Store one image with its true label. The tag's settings need `capture`.
      parameters:
        - *tag
        - {name: label, in: query, required: true, schema: {type: string}, description: "The image's class, by name or number, or its text."}
        - {name: new_class, in: query, schema: {type: boolean, default: false}, description: Take a class that the model lacks.}
      requestBody:
        required: true
        content:
          application/octet-stream:
            schema: {type: string, format: binary, description: "The image, in any form that /predict takes."}
      responses:
        "200": {description: "It is stored. The reply has the image's id, and the label as the model spells it."}
        "400": {description: bad_request or bad_image., content: *error}
        "507": {description: storage_full. Labelled images fill the tag's `capture.max_mb`., content: *error}
  /captures:
    delete:
      operationId: deleteCaptures
      summary: Delete for good the images that came in one request, under every tag. It needs the admin key, unless nobody else can call.
      parameters:
        - {name: request_id, in: query, required: true, schema: {type: string}, description: The X-Request-Id of the request's reply.}
      responses:
        "200": {description: "The number of images deleted, by tag."}
        "403": {description: forbidden. It needs an admin key., content: *error}
        "404": {description: not_found. No kept image came in that request., content: *error}
  /models:
    get:
      operationId: listModels
      summary: Every model, as /models/{tag} describes it.
      parameters:
        - &fresh {name: fresh, in: query, schema: {type: boolean, default: false}, description: Wait until the server has taken up what is in its folder now.}
      responses:
        "200":
          description: '{"models": [...]}'
          content:
            application/json:
              schema: {type: object, required: [models], properties: {models: {type: array, items: {$ref: "#/components/schemas/Model"}}}}
  /models/{tag}:
    get:
      operationId: describeModel
      summary: A model's state, versions, signatures, preprocessing, engine and replicas, and why a load failed.
      parameters: [*tag, *fresh]
      responses:
        "200": {description: The model., content: {application/json: {schema: {$ref: "#/components/schemas/Model"}}}}
        "404": {description: unknown_model., content: *error}
  /healthz:
    get:
      operationId: alive
      summary: Whether the server is alive.
      responses:
        "200": {description: It is.}
  /readyz:
    get:
      operationId: ready
      summary: Whether every model found at start is serving or has failed, and at least one serves.
      responses:
        "200": {description: Ready.}
        "503": {description: not_ready., content: *error}
  /metrics:
    get:
      operationId: metrics
      summary: The figures of every router, by model and version, for Prometheus.
      responses:
        "200": {description: Prometheus's text format.}
security: [{}, {key: []}]
components:
  securitySchemes:
    key: {type: http, scheme: bearer}
  schemas:
    Error:
      type: object
      required: [code, message]
      properties: {code: {type: string}, message: {type: string}}
    Failure:
      type: object
      required: [error]
      properties: {error: {$ref: "#/components/schemas/Error"}}
    Predictions:
      type: object
      required: [model, version, predictions]
      properties:
        model: {type: string}
        version: {type: integer}
        versions: {type: object, description: "By tag, the versions of a pipeline's models that ran."}
        warnings: {type: array, items: {type: string}}
        predictions:
          type: array
          items:
            type: object
            properties:
              classes:
                type: array
                items:
                  type: object
                  required: [index, label, score]
                  properties: {index: {type: integer}, label: {type: string}, score: {type: number}}
              text: {type: string}
              confidence: {type: number, description: The chance of the text's least certain character.}
              boxes:
                type: array
                items:
                  type: object
                  required: [x1, y1, x2, y2]
                  properties:
                    {x1: {type: number}, y1: {type: number}, x2: {type: number}, y2: {type: number},
                     score: {type: number}, index: {type: integer}, label: {type: string},
                     landmarks: &points {type: array, items: {type: array, items: {type: number}}},
                     landmark_scores: {type: array, items: {type: number}},
                     mask: {type: string, description: "A base64 PNG of the box's pixels, with 1 on the object."},
                     corners: *points, text: {type: string}, classes: {type: array}, error: {$ref: "#/components/schemas/Error"},
                     models: &models {type: object, description: "By tag, the answers of a pipeline's models."}}
              models: *models
              uncropped: {type: integer, description: How many boxes were over a pipeline's limit.}
              mask: {type: string, contentEncoding: base64, contentMediaType: image/png}
              image: {type: string, contentEncoding: base64, contentMediaType: image/png}
              outputs: {type: object}
              preview: {type: [object, "null"]}
              original: {type: object}
              error: {$ref: "#/components/schemas/Error"}
    Model:
      type: object
      required: [tag, state, versions, replicas]
      properties:
        tag: {type: string}
        state: {enum: [preparing, loading, ready, idle, draining, failed]}
        version: {type: [integer, "null"]}
        reason: {type: [string, "null"]}
        engine: {type: [string, "null"]}
        signatures: {type: object}
        preprocessing: {type: [object, "null"]}
        labels: {type: object}
        traffic: {type: object}
        shadow: {type: [object, "null"]}
        evaluation: {type: [object, "null"]}
        capture: {type: [object, "null"]}
        live_accuracy: {type: [object, "null"]}
        versions: {type: array, items: {type: object}}
        replicas:
          type: array
          items:
            type: object
            required: [node, pid, gpu, device]
            properties:
              {node: {type: string}, pid: {type: integer}, gpu: {type: [integer, string, "null"]}, device: {enum: [cpu, gpu]}}
