-- Ends a track and frees its history, which its queued entries do not need. Returns how many
-- frames it accepted, or nil when there is no such track.

local REQUEST_TTL_MS = 600000

local name, track_ttl_ms, request_id = read_arguments(3)
local request_key = request_id ~= '' and END_REQUEST .. #request_id .. ':' .. request_id .. name
local first_reply = request_key and call('GET', request_key)
if first_reply then return first_reply end

local track = read_track(TRACK .. name)
if not track then return nil end

for _, member in ipairs(cjson.decode(call('HGET', track.key, 'members'))) do
  local total_count, slots = call('HGET', track.key, 'profiles:' .. member.name) or 0, {}
  for i = 1, math.min(total_count, member.history or 0) do
    slots[i] = format_slot_field(member.name, i - 1)
  end
  if #slots > 0 then call('HDEL', track.key, unpack(slots)) end
end
call('ZREM', LIVE_TRACKS, name)
call('HSET', track.key, 'ended', 1)
track.ended = true
expire_if_complete(track, track_ttl_ms)
if request_key then call('SET', request_key, track.accepted, 'PX', REQUEST_TTL_MS) end
return track.accepted
