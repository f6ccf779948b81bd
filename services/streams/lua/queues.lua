-- Returns the id of the latest announcement and, for each unexpired queue, its model version, its
-- length, and the age of its oldest entry in milliseconds.

local latest, queues, now = '0', {}, get_time_ms()
for _, announcement in ipairs(call('XRANGE', QUEUES, '-', '+')) do
  local id, model = announcement[1], announcement[2][2]
  local queue = QUEUE .. model
  if call('EXISTS', queue) == 1 then
    local oldest = call('XRANGE', queue, '-', '+', 'COUNT', 1)[1]
    local age_ms = oldest and math.max(now - string.match(oldest[1], '%d+'), 0) or 0
    latest, queues[#queues + 1] = id, { model, call('XLEN', queue), age_ms }
  else
    call('XDEL', QUEUES, id)
  end
end
return { latest, queues }
