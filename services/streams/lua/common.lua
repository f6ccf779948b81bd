local call, format = redis.call, string.format
local ENDED_TTL_MS = 60000 -- long enough to look up an ended track's last results

local argument_index = 0
-- Returns the next `count` items of ARGV.
local function read_arguments(count)
  argument_index = argument_index + count
  return unpack(ARGV, argument_index - count + 1, argument_index)
end

local function get_time_ms()
  local time = call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- A cursor is MILLISECONDS-NUMBER. Results are numbered without gaps, so a watcher can detect
-- that some have expired.
local function get_last_cursor()
  if call('EXISTS', RESULTS) == 0 then return '0-0' end
  local info = call('XINFO', 'STREAM', RESULTS)
  for i = 1, #info, 2 do
    if info[i] == 'last-generated-id' then return info[i + 1] end
  end
end

local function format_slot_field(member, slot) return format('profile:%s:%d', member, slot) end

local function read_track(key)
  local id, model, accepted, released, ended =
    unpack(call('HMGET', key, 'id', 'model', 'accepted', 'released', 'ended'))
  if not id then return nil end
  accepted, released = tonumber(accepted), tonumber(released)
  return {
    key = key, id = id, model = model, accepted = accepted, released = released, ended = ended,
  }
end

-- Returns the current or retired track with this name and id, or nil if it has expired.
local function find_track(name, id)
  local track = read_track(TRACK .. name)
  return track and track.id == id and track or read_track(RETIRED .. id)
end

-- A track never expires while it has a queued frame, however long inference is unavailable.
local function expire_if_complete(track, ttl_ms)
  if track.accepted == track.released then
    call('PEXPIRE', track.key, track.ended and math.min(ttl_ms, ENDED_TTL_MS) or ttl_ms)
  end
end

local function remove_entries(queue, ids)
  for first = 1, #ids, 1000 do -- unpack fails at 8,000
    local last = math.min(first + 999, #ids)
    call('XACK', queue, GROUP, unpack(ids, first, last))
    call('XDEL', queue, unpack(ids, first, last))
  end
end

