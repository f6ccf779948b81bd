-- Publishes results and removes their entries. Only a track's next result is published, so two
-- consumers that hold the same entry publish it once. Returns the entry ids that it published.

local queue, max_results, track_ttl_ms, recorded = read_arguments(4)
local last_ms, number = string.match(get_last_cursor(), '(%d+)-(%d+)')
local ms = math.max(get_time_ms(), last_ms)

-- A stored outcome of the next frame is returned only in a segment from record.lua. Publishing
-- this result without such a segment would leave that outcome unpublished.
local function can_publish(track, sequence_number)
  if not track or sequence_number ~= track.released + 1 then return false end
  return recorded == '1'
    or call('HEXISTS', track.key, format('outcome:%d', sequence_number + 1)) == 0
end

local published = {}
while argument_index < #ARGV do
  local entry, name, id, sequence_number, frame, result, failed, scores = read_arguments(8)
  local track = find_track(name, id)
  if can_publish(track, tonumber(sequence_number)) then
    number = number + 1
    local cursor = format('%d-%d', ms, number)
    call('XADD', RESULTS, cursor, 'result', result) -- first: if it fails, nothing is acknowledged
    local original = failed == '1' and call('XRANGE', queue, entry, entry)[1]
    if original then
      call('XADD', DEAD_LETTERS, 'MAXLEN', 10000, cursor, 'result', result, unpack(original[2]))
    end
    call('HSET', track.key, 'frame:' .. frame, cursor, 'released', sequence_number)
    call('HDEL', track.key, 'outcome:' .. sequence_number)
    if scores ~= '' then call('HSET', track.key, 'memory', scores) end
    track.released = track.released + 1
    expire_if_complete(track, track_ttl_ms)
    published[#published + 1] = entry
  end
end
remove_entries(queue, published)
-- The queue expires with its model's last track, so a version that has one is still in use.
if call('XLEN', queue) == 0 then call('PEXPIRE', queue, track_ttl_ms) end
call('XTRIM', RESULTS, 'MAXLEN', '~', max_results)
return published
