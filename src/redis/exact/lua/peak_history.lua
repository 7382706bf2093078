-- The minimum free capacity that a bucket has had since any past time, which bounds a late refund. It mirrors
-- src/meter/bucket/peak_history.rs.
--
-- A peak is two fields: the time of a debit, and the free capacity just before it, in fractional tokens. Both increase
-- from each peak to the next.

local MAX_PEAK_COUNT = 16

-- Returns the history of a bucket's `record`, or nil if it has none. Removes a history that has missed a debit, as
-- happens when an earlier version of the script makes one.
local function get_history(record)
  local history = record[BUCKET_HISTORY]
  -- In the record that the fast path reuses, this field is a number.
  if type(history) ~= 'table' then return nil end
  if history[HISTORY_DEBITED_AT] == record[BUCKET_DEBITED_AT] then return history end
  record[BUCKET_HISTORY] = nil
end

-- Starts a history at the debit that was just made, unless `record` has one.
local function start_history(record)
  local debited_at = record[BUCKET_DEBITED_AT]
  record[BUCKET_HISTORY] = get_history(record) or { debited_at, debited_at }
end

-- Records the bucket's `free_tokens` just before a debit at `now`.
local function record_peak(history, free_tokens, now)
  history[HISTORY_DEBITED_AT] = now
  local length = #history
  while length > FIRST_PEAK and history[length] >= free_tokens do
    history[length], history[length - 1] = nil, nil
    length = length - 2
  end
  if length > FIRST_PEAK and history[length - 1] == now then return end
  history[length + 1] = now
  history[length + 2] = free_tokens
  if length + 1 < FIRST_PEAK + 2 * MAX_PEAK_COUNT then return end
  -- Merge the two closest peaks into one with the lower free capacity and the later time.
  local merge_index, min_difference = FIRST_PEAK, math.huge
  for index = FIRST_PEAK, length, 2 do
    local difference = history[index + 3] - history[index + 1]
    if difference < min_difference then merge_index, min_difference = index, difference end
  end
  table.remove(history, merge_index + 3)
  history[merge_index] = table.remove(history, merge_index + 2)
end

-- Clamps a refund of `tokens` to the minimum free capacity after `debited_at`, and returns the result. Subtracts it
-- from the later peaks, and removes the earlier peaks that those then reach.
local function clamp_refund(history, tokens, debited_at)
  local first_index = FIRST_PEAK
  while history[first_index] and history[first_index] <= debited_at do first_index = first_index + 2 end
  if not history[first_index] then return tokens end
  tokens = math.min(tokens, history[first_index + 1])
  for index = first_index + 1, #history, 2 do history[index] = history[index] - tokens end
  while first_index > FIRST_PEAK and history[first_index - 1] >= history[first_index + 1] do
    first_index = first_index - 2
    table.remove(history, first_index)
    table.remove(history, first_index)
  end
  return tokens
end

