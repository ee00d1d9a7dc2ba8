-- Arguments: seconds, connections, content type, paths joined by commas, and the files to post in turn.
-- After those seconds it sends no more and waits for every reply. Cutting off instead would throw away
-- the batches under way, which counts against the servers that batch most.
local ffi = require("ffi")
ffi.cdef [[
  typedef struct { long seconds, microseconds; } moment;
  int gettimeofday(moment *, void *);
  int getpid(void);
  int kill(int, int);
]]
local SIGINT, clock = 2, ffi.new("moment")
local requests, sent, resting, seconds, connections, start, worker = {}, 0, 0

local function now()
  ffi.C.gettimeofday(clock, nil)
  return tonumber(clock.seconds) + tonumber(clock.microseconds) / 1e6
end

function setup(thread)
  worker = thread
end

function init(arguments)
  seconds, connections = tonumber(arguments[1]), tonumber(arguments[2])
  for at = 5, #arguments do
    local file = assert(io.open(arguments[at], "rb"))
    local body = file:read("*a")
    file:close()
    for path in arguments[4]:gmatch("[^,]+") do
      -- The second header lets Triton take a bare image, and the others ignore it.
      local headers = {["Content-Type"] = arguments[3], ["Inference-Header-Content-Length"] = "0"}
      requests[#requests + 1] = wrk.format("POST", path, headers, body)
    end
  end
end

function request()
  start = start or now()
  if now() - start < seconds then
    sent = sent + 1
    return requests[sent % #requests + 1]
  end
  resting = resting + 1
  if resting == connections then
    elapsed = now() - start
    ffi.C.kill(ffi.C.getpid(), SIGINT)
  end
  return ""
end

function done(summary, latency)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  print(string.format('{"requests": %d, "seconds": %f, "median_ms": %f, "failed": %d}',
    summary.requests, worker:get("elapsed") or 0, latency:percentile(50) / 1000, failed))
end
