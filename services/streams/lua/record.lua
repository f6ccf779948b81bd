-- Stores each frame's outcome by sequence number. Returns, for each track, the segment of
-- consecutive outcomes that no earlier frame blocks.
--
-- An entry in a segment stays pending until release.lua publishes it, so if its consumer crashes
-- the next one gets the segment again. An entry after a gap is acknowledged immediately: the
-- consumer that fills the gap publishes it.

local queue = read_arguments(1)
local tracks, order, published = {}, {}, {}
while argument_index < #ARGV do
  local entry, name, id, sequence_number, outcome = read_arguments(5)
  local track = tracks[id] or find_track(name, id)
  if track and tonumber(sequence_number) > track.released then
    if not tracks[id] then
      tracks[id], order[#order + 1], track.sequence_numbers = track, track, {}
    end
    call('HSETNX', track.key, 'outcome:' .. sequence_number, outcome)
    track.sequence_numbers[entry] = tonumber(sequence_number)
  else -- another consumer has published it
    published[#published + 1] = entry
  end
end
remove_entries(queue, published)

local segments = {}
for _, track in ipairs(order) do
  local segment = {}
  repeat
    local outcome = call('HGET', track.key, format('outcome:%d', track.released + #segment + 1))
    segment[#segment + 1] = outcome or nil
  until not outcome
  for entry, sequence_number in pairs(track.sequence_numbers) do
    if sequence_number > track.released + #segment then call('XACK', queue, GROUP, entry) end
  end
  if #segment > 0 then
    local previous_scores = call('HGET', track.key, 'memory') or ''
    segments[#segments + 1] = { track.id, track.released + 1, segment, previous_scores }
  end
end
return segments
