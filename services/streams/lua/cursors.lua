-- Returns the cursor before the oldest retained result, and the cursor of the newest.

local last = get_last_cursor()
local oldest = call('XRANGE', RESULTS, '-', '+', 'COUNT', 1)[1]
if not oldest then return { last, last } end
local ms, number = string.match(oldest[1], '(%d+)-(%d+)')
return { format('%s-%d', ms, number - 1), last }
