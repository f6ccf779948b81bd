-- Returns the model version of each track in ARGV, or nil for a track that is not live.

local models = {}
for i, name in ipairs(ARGV) do
  local track = read_track(TRACK .. name)
  models[i] = track and not track.ended and track.model or false
end
return models
