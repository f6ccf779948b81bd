-- Accepts frames in order: checks for a duplicate, updates the track and appends a queue entry.
-- Returns a status for each, and stops at the first that is neither accepted nor a duplicate.

local max_backlog, max_tracks, track_ttl_ms = read_arguments(3)
local now = get_time_ms()
local expiry = format('%d', now + track_ttl_ms)

-- Returns a table that computes each value with `compute` on first access.
local function create_lazy_table(compute)
  return setmetatable({}, { __index = function(cache, key)
    cache[key] = compute(key)
    return cache[key]
  end })
end

local members_by_json = create_lazy_table(cjson.decode)
local backlogs = create_lazy_table(function(model) return call('XLEN', QUEUE .. model) end)
local slots_by_member = create_lazy_table(function(member)
  return create_lazy_table(function(slot) return format_slot_field(member, slot) end)
end)

local function open_queue(model)
  if call('EXISTS', QUEUE .. model) == 0 then
    call('XGROUP', 'CREATE', QUEUE .. model, GROUP, '0', 'MKSTREAM')
    call('XADD', QUEUES, '*', 'model', model)
  end
  call('PERSIST', QUEUE .. model)
end

local cursor
local function begin_track(key, ended, model, members)
  local id = call('INCR', TRACK_COUNT) -- first: a full Redis rejects only a script's first write
  if ended and ended.accepted > ended.released then
    call('RENAME', key, RETIRED .. ended.id)
  elseif ended then
    call('UNLINK', key)
  end
  cursor = cursor or get_last_cursor()
  call('HSET', key, 'id', id, 'model', model, 'members', members, 'begun', cursor, 'released', 0)
  call('ZREMRANGEBYSCORE', LIVE_TRACKS, '-inf', now)
  return { id = id, accepted = 0 }
end

-- Appends a chip's profiles to the ring buffer, and returns a uniform subsample of the buffer.
local function extend_sequence(key, member, profiles)
  local size, history, slots = member.profile_bytes, member.history, slots_by_member[member.name]
  local added_count = #profiles / size
  local total_count = call('HINCRBY', key, 'profiles:' .. member.name, added_count)
  local fields = {}
  for i = math.max(added_count - history, 0), added_count - 1 do
    fields[#fields + 1] = slots[(total_count - added_count + i) % history]
    fields[#fields + 1] = string.sub(profiles, i * size + 1, (i + 1) * size)
  end
  if added_count > 0 then call('HSET', key, unpack(fields)) end

  local buffered_count = math.min(total_count, history)
  local length = math.min(buffered_count, member.length)
  local selected_slots, steps, floor = {}, math.max(length - 1, 1), math.floor
  for i = 1, length do -- matches get_uniform_indices in shared/preprocessing
    local age = floor((length - i) * (buffered_count - 1) / steps)
    selected_slots[i] = slots[(total_count - 1 - age) % history]
  end
  return table.concat(call('HMGET', key, unpack(selected_slots)))
end

local function accept_frame()
  local name, frame, model, can_start_track, header, description = read_arguments(6)
  local key, members = TRACK .. name, members_by_json[description]
  local inputs = { read_arguments(#members) }
  local track = read_track(key)
  local is_live = track and not track.ended

  if is_live and call('HEXISTS', key, 'frame:' .. frame) == 1 then return 'duplicate' end
  if (is_live and track.model ~= model) or (not is_live and can_start_track == '0') then
    return 'stale'
  end
  if backlogs[model] >= tonumber(max_backlog) then return 'backlog' end
  if not is_live then
    if call('ZCOUNT', LIVE_TRACKS, now, '+inf') >= tonumber(max_tracks) then return 'tracks' end
    track = begin_track(key, track, model, description)
  end

  local sequence_number = track.accepted + 1
  call('HSET', key, 'accepted', sequence_number, 'frame:' .. frame, '')
  call('PERSIST', key)
  call('ZADD', LIVE_TRACKS, expiry, name)
  local entry = { 'track', track.id, 'place', sequence_number, 'header', header }
  for i, member in ipairs(members) do
    entry[#entry + 1] = 'input:' .. member.name
    entry[#entry + 1] = member.history and extend_sequence(key, member, inputs[i]) or inputs[i]
  end
  if backlogs[model] == 0 then open_queue(model) end -- only an empty queue expires
  call('XADD', QUEUE .. model, '*', unpack(entry))
  backlogs[model] = backlogs[model] + 1
  return 'accepted'
end

local statuses = {}
while argument_index < #ARGV do
  local status = accept_frame()
  statuses[#statuses + 1] = status
  if status ~= 'accepted' and status ~= 'duplicate' then break end
end
return statuses
