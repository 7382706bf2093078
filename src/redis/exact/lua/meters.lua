-- The rate-limiting algorithms. They mirror src/meter, and ../tests/parity.rs checks that both give equal results.
--
-- Times are in microseconds, and windows are aligned to the Unix epoch. indices.lua defines the fields of `record`,
-- and decide.lua those of `policy`. Every meter has these functions:
--
--   initialize(policy, record, now)                  sets a full balance
--   get_balance(policy, record, now)                 returns the balance, which is negative during a debt
--   available_at(policy, record, tokens, now)        returns the earliest time at which `tokens` are available
--   debit(policy, record, tokens, now)               debits unconditionally
--   refund(policy, record, tokens, debited_at, now)  returns tokens of an earlier debit

local floor, ceil, fmod, min, max, format = math.floor, math.ceil, math.fmod, math.min, math.max, string.format
local pack_struct, unpack_struct = struct.pack, struct.unpack

-- A duration of 2^51 or more is treated as infinite.
local NEVER = 2 ^ 60
local MAX_EXACT_INTEGER = 2 ^ 53
local MIN_BALANCE = -2 ^ 51

-- Formats an integer without an exponent.
local function format_integer(value)
  return format(value < 2 ^ 31 and value >= 0 and '%d' or '%.0f', value)
end

-- Returns the exact quotient and remainder of `left * right / divisor`. If the product is not exact as a double and
-- the quotient is at least 2^51, returns NEVER.
local function multiply_divide(left, right, divisor)
  local product = left * right
  if product < MAX_EXACT_INTEGER then
    local remainder = fmod(product, divisor)
    return (product - remainder) / divisor, remainder
  elseif product / divisor >= 2 ^ 51 then
    return NEVER, 0
  end
  -- Binary long multiplication of `left` by `right % divisor`, reduced after each bit so that every value is exact.
  local right_remainder = fmod(right, divisor)
  local base_quotient = left * ((right - right_remainder) / divisor)
  local quotient, remainder = 0, 0
  local bit = 2 ^ 52
  while bit >= 1 do
    quotient = quotient * 2
    remainder = remainder * 2
    if left >= bit then
      left = left - bit
      remainder = remainder + right_remainder
    end
    while remainder >= divisor do
      quotient = quotient + 1
      remainder = remainder - divisor
    end
    bit = bit / 2
  end
  return base_quotient + quotient, remainder
end

-- The token bucket. It accrues `policy.count` tokens per `policy.period`, up to `policy.limit`.
local bucket = {}

function bucket.initialize(policy, record, now)
  record[BUCKET_UPDATED_AT] = now
  record[BUCKET_TOKENS] = policy.limit
  record[BUCKET_FRACTION] = 0
  record[BUCKET_DEBITED_AT] = 0
end

function bucket.get_balance(policy, record, now)
  local updated_at = record[BUCKET_UPDATED_AT]
  local tokens = record[BUCKET_TOKENS]
  if now > updated_at then
    local period = policy.period
    local accrued_tokens, fraction = multiply_divide(now - updated_at, policy.count, period)
    fraction = fraction + record[BUCKET_FRACTION]
    if fraction >= period then
      accrued_tokens = accrued_tokens + 1
      fraction = fraction - period
    end
    tokens = tokens + accrued_tokens
    record[BUCKET_UPDATED_AT] = now
    record[BUCKET_TOKENS] = tokens
    record[BUCKET_FRACTION] = fraction
  end
  if tokens < policy.limit then return tokens end
  record[BUCKET_TOKENS] = policy.limit
  record[BUCKET_FRACTION] = 0
  return policy.limit
end

function bucket.available_at(policy, record, tokens, now)
  local missing_tokens = tokens - bucket.get_balance(policy, record, now)
  if missing_tokens <= 0 then return now end
  local count = policy.count
  if count == 0 then return NEVER end
  local wait, remainder = multiply_divide(missing_tokens, policy.period, count)
  return now + wait + ceil((remainder - record[BUCKET_FRACTION]) / count)
end

function bucket.debit(policy, record, tokens, now)
  local balance = bucket.get_balance(policy, record, now)
  local history = record[BUCKET_HISTORY] and get_history(record)
  if history then record_peak(history, policy.limit - balance - record[BUCKET_FRACTION] / policy.period, now) end
  balance = balance - tokens
  record[BUCKET_TOKENS] = balance > MIN_BALANCE and balance or MIN_BALANCE
  record[BUCKET_DEBITED_AT] = now
end

-- The refund omits the tokens that would have overflowed without the debit. If the history does not reach back to
-- `debited_at` and there has been a later debit, that may be all tokens that have accrued since.
function bucket.refund(policy, record, tokens, debited_at, now)
  local history = get_history(record)
  if history and history[HISTORY_STARTED_AT] <= debited_at then
    tokens = clamp_refund(history, tokens, debited_at)
  elseif record[BUCKET_DEBITED_AT] > debited_at then
    tokens = max(tokens - multiply_divide(now - debited_at, policy.count, policy.period) - 1, 0)
  end
  local balance = bucket.get_balance(policy, record, now) + floor(tokens)
  local fraction = record[BUCKET_FRACTION] + floor(tokens % 1 * policy.period)
  record[BUCKET_TOKENS] = fraction < policy.period and balance or balance + 1
  record[BUCKET_FRACTION] = fmod(fraction, policy.period)
end

-- Returns the end of the window that contains `time`. A calendar uses `policy.window_ends`, and outside that list
-- extrapolates by its period.
local function find_window_end(policy, time)
  local window_ends = policy.window_ends
  if not window_ends then return time - fmod(time, policy.period) + policy.period end
  local nearest_end
  if time < window_ends[1] then
    nearest_end = window_ends[1]
  elseif time >= window_ends[#window_ends] then
    nearest_end = window_ends[#window_ends]
  end
  if nearest_end then return time - (time - nearest_end) % policy.period + policy.period end
  for _, window_end in ipairs(window_ends) do
    if window_end > time then return window_end end
  end
end

-- Builds a meter from a `window` with `count_used`, `add_tokens`, `available_at` and `remove_tokens`, and adds debt to
-- it. A debt advances the window to DEBT_REPAID_AT, and nothing is available before that time.
local function create_window_meter(window)
  local meter = {}

  -- All kinds of window start with zeros in the same four fields.
  function meter.initialize(policy, record)
    record[DEBT_REPAID_AT] = 0
    record[WINDOW_END] = 0
    record[CURRENT_COUNT] = 0
    record[PREVIOUS_COUNT] = 0
  end

  function meter.get_balance(policy, record, now)
    if now < record[DEBT_REPAID_AT] then return -1 end
    return policy.limit - window.count_used(policy, record, now)
  end

  function meter.available_at(policy, record, tokens, now)
    if record[DEBT_REPAID_AT] >= NEVER then return NEVER end
    return (window.available_at(policy, record, tokens, max(now, record[DEBT_REPAID_AT])))
  end

  function meter.debit(policy, record, tokens, now)
    local time = max(now, record[DEBT_REPAID_AT])
    if time >= NEVER then return end
    local covered_tokens = max(min(tokens, policy.limit - window.count_used(policy, record, time)), 0)
    if covered_tokens > 0 then window.add_tokens(policy, record, covered_tokens, time) end
    if tokens <= covered_tokens then return end

    -- The debt consumes `full_window_count` whole windows, and `last_window_tokens` of one more.
    local full_window_count = floor((tokens - covered_tokens - 1) / policy.limit)
    local last_window_tokens = tokens - covered_tokens - full_window_count * policy.limit
    local first_window_tokens = full_window_count == 0 and last_window_tokens or policy.limit
    local repaid_at = window.available_at(policy, record, first_window_tokens, time) + full_window_count * policy.period
    -- Calendar windows vary in length, so round to the nearest window end.
    if policy.window_ends then repaid_at = find_window_end(policy, repaid_at - policy.period / 2) end
    if repaid_at - now >= 2 ^ 51 then
      record[DEBT_REPAID_AT] = NEVER
    else
      record[DEBT_REPAID_AT] = repaid_at
      window.add_tokens(policy, record, last_window_tokens, repaid_at)
    end
  end

  function meter.refund(policy, record, tokens, debited_at, now)
    if record[DEBT_REPAID_AT] < NEVER then
      window.remove_tokens(policy, record, tokens, debited_at, max(now, record[DEBT_REPAID_AT]))
    end
  end

  return meter
end

-- Starts a new fixed or sliding window if the current one has ended.
local function advance_window(policy, record, now)
  if now >= record[WINDOW_END] then
    local is_adjacent = now - record[WINDOW_END] < policy.period
    record[PREVIOUS_COUNT] = is_adjacent and record[CURRENT_COUNT] or 0
    record[CURRENT_COUNT] = 0
    record[WINDOW_END] = find_window_end(policy, now)
  end
end

-- The fixed window, which is also used for calendars.
local fixed = {}

function fixed.count_used(policy, record, now)
  advance_window(policy, record, now)
  return record[CURRENT_COUNT]
end

function fixed.add_tokens(policy, record, tokens, now)
  record[CURRENT_COUNT] = fixed.count_used(policy, record, now) + tokens
end

function fixed.available_at(policy, record, tokens, now)
  return fixed.count_used(policy, record, now) + tokens <= policy.limit and now or record[WINDOW_END]
end

function fixed.remove_tokens(policy, record, tokens, debited_at, now)
  advance_window(policy, record, now)
  if find_window_end(policy, debited_at) == record[WINDOW_END] then
    record[CURRENT_COUNT] = max(record[CURRENT_COUNT] - tokens, 0)
  end
end

-- The sliding window. It weights the previous count by the part of the current window that remains, rounding up.
local sliding = {}

sliding.add_tokens = fixed.add_tokens

function sliding.remove_tokens(policy, record, tokens, debited_at, now)
  fixed.remove_tokens(policy, record, tokens, debited_at, now)
  if find_window_end(policy, debited_at) + policy.period == record[WINDOW_END] then
    record[PREVIOUS_COUNT] = max(record[PREVIOUS_COUNT] - tokens, 0)
  end
end

function sliding.count_used(policy, record, now)
  advance_window(policy, record, now)
  local weighted_count, remainder = multiply_divide(record[PREVIOUS_COUNT], record[WINDOW_END] - now, policy.period)
  return record[CURRENT_COUNT] + weighted_count + (remainder > 0 and 1 or 0)
end

function sliding.available_at(policy, record, tokens, now)
  advance_window(policy, record, now)
  local max_used = policy.limit - tokens
  if record[CURRENT_COUNT] > max_used then
    return record[WINDOW_END] + policy.period - multiply_divide(max_used, policy.period, record[CURRENT_COUNT])
  end
  local max_weighted_count = max_used - record[CURRENT_COUNT]
  if max_weighted_count >= record[PREVIOUS_COUNT] then return now end
  return max(record[WINDOW_END] - multiply_divide(max_weighted_count, policy.period, record[PREVIOUS_COUNT]), now)
end

-- The segmented window, with `policy.count` segments. A segment's tokens expire one period after its start.
local segmented = {}

local function find_segment_start(policy, time)
  local offset = fmod(time, policy.period)
  local segment_index = multiply_divide(offset, policy.count, policy.period)
  local start_offset, remainder = multiply_divide(segment_index, policy.period, policy.count)
  return time - offset + start_offset + (remainder > 0 and 1 or 0)
end

function segmented.count_used(policy, record, now)
  while record[FIRST_SEGMENT] and record[FIRST_SEGMENT] + policy.period <= now do
    table.remove(record, FIRST_SEGMENT)
    local expired_tokens = table.remove(record, FIRST_SEGMENT)
    record[SEGMENT_SUM] = record[SEGMENT_SUM] - expired_tokens
  end
  return record[SEGMENT_SUM]
end

function segmented.add_tokens(policy, record, tokens, now)
  record[SEGMENT_SUM] = segmented.count_used(policy, record, now) + tokens
  local segment_start = find_segment_start(policy, now)
  local last_index = #record
  if last_index >= FIRST_SEGMENT and record[last_index - 1] == segment_start then
    record[last_index] = record[last_index] + tokens
  else
    record[last_index + 1] = segment_start
    record[last_index + 2] = tokens
  end
end

function segmented.available_at(policy, record, tokens, now)
  local excess_tokens = segmented.count_used(policy, record, now) + tokens - policy.limit
  local available_at = now
  local index = FIRST_SEGMENT
  while excess_tokens > 0 do
    available_at = record[index] + policy.period
    excess_tokens = excess_tokens - record[index + 1]
    index = index + 2
  end
  return available_at
end

function segmented.remove_tokens(policy, record, tokens, debited_at, now)
  -- Called for its side effect of removing the expired segments.
  segmented.count_used(policy, record, now)
  for index = FIRST_SEGMENT, #record, 2 do
    if record[index] == find_segment_start(policy, debited_at) then
      tokens = min(tokens, record[index + 1])
      record[SEGMENT_SUM] = record[SEGMENT_SUM] - tokens
      record[index + 1] = record[index + 1] - tokens
    end
  end
end

-- The sliding log. Its entries are in the sorted set `policy.log_key`. An entry's score is its time, and its member
-- is the cumulative total of the tokens added up to that time.
local log = {}

-- The last formatted score. Formatting is slow, and most entries of a batch have the same time.
local cached_time, cached_score

local function insert_log_entry(policy, time, total)
  if time ~= cached_time then
    cached_time = time
    cached_score = format_integer(time)
  end
  redis.call('ZADD', policy.log_key, cached_score, format(total < 2 ^ 31 and '%016d' or '%016.0f', total))
end

-- Rewrites the entries from `min_score` on. `map_total(total, time, next_time)` returns an entry's new total, or nil to
-- remove the entry.
local function rewrite_log(policy, min_score, map_total)
  local entries = redis.call('ZRANGEBYSCORE', policy.log_key, min_score, '+inf', 'WITHSCORES')
  redis.call('ZREMRANGEBYSCORE', policy.log_key, min_score, '+inf')
  for index = 1, #entries, 2 do
    local time = tonumber(entries[index + 1])
    local total = map_total(tonumber(entries[index]), time, tonumber(entries[index + 3]))
    if total then insert_log_entry(policy, time, total) end
  end
end

-- Also removes the expired entries from the sorted set.
function log.count_used(policy, record, now)
  local is_empty = record[LOG_ADDED_TOTAL] == record[LOG_EXPIRED_TOTAL]
  if is_empty or record[LOG_FIRST_AT] and record[LOG_FIRST_AT] + policy.period > now then
    return record[LOG_ADDED_TOTAL] - record[LOG_EXPIRED_TOTAL]
  end
  local cutoff = format_integer(now - policy.period)
  local last_expired = redis.call('ZREVRANGEBYSCORE', policy.log_key, cutoff, '-inf', 'LIMIT', 0, 1)[1]
  if last_expired then redis.call('ZREMRANGEBYSCORE', policy.log_key, '-inf', cutoff) end
  if record[LOG_LAST_AT] + policy.period <= now then
    -- This case does not depend on the sorted set, so the tokens expire even if Redis has evicted it.
    record[LOG_EXPIRED_TOTAL] = record[LOG_ADDED_TOTAL]
  elseif last_expired then
    record[LOG_EXPIRED_TOTAL] = tonumber(last_expired)
  end
  record[LOG_FIRST_AT] = tonumber(redis.call('ZRANGE', policy.log_key, 0, 0, 'WITHSCORES')[2]) or record[LOG_LAST_AT]
  return record[LOG_ADDED_TOTAL] - record[LOG_EXPIRED_TOTAL]
end

function log.add_tokens(policy, record, tokens, now)
  if log.count_used(policy, record, now) == 0 then
    redis.call('DEL', policy.log_key)
    record[LOG_ADDED_TOTAL] = 0
    record[LOG_EXPIRED_TOTAL] = 0
    record[LOG_FIRST_AT] = now
  elseif record[LOG_LAST_AT] == now then
    -- The new entry replaces the one with the same time.
    redis.call('ZREMRANGEBYRANK', policy.log_key, -1, -1)
  else
    -- At 1,024 entries, keep only the last entry in each 1/128 of the period. The rewrite also subtracts the expired
    -- total, which keeps the totals exact as doubles.
    local expired_total = record[LOG_EXPIRED_TOTAL]
    local should_merge = record[LOG_ADDED_TOTAL] - expired_total >= 1024 and redis.call('ZCARD', policy.log_key) >= 1024
    if should_merge or expired_total > 2 ^ 51 then
      local merge_interval = max(floor(policy.period / 128), 1)
      rewrite_log(policy, '-inf', function(total, time, next_time)
        if should_merge and next_time and floor(next_time / merge_interval) == floor(time / merge_interval) then
          return nil
        end
        return total - expired_total
      end)
      record[LOG_ADDED_TOTAL] = record[LOG_ADDED_TOTAL] - expired_total
      record[LOG_EXPIRED_TOTAL] = 0
    end
  end
  record[LOG_ADDED_TOTAL] = record[LOG_ADDED_TOTAL] + tokens
  record[LOG_LAST_AT] = now
  insert_log_entry(policy, now, record[LOG_ADDED_TOTAL])
end

function log.available_at(policy, record, tokens, now)
  if log.count_used(policy, record, now) + tokens <= policy.limit then return now end
  -- Binary search for the first entry whose expiry frees enough tokens. The whole limit requires the last entry.
  local entry_time = record[LOG_LAST_AT]
  local low = 0
  local high = tokens < policy.limit and redis.call('ZCARD', policy.log_key) - 1 or -1
  while low <= high do
    local middle = floor((low + high) / 2)
    local entry = redis.call('ZRANGE', policy.log_key, middle, middle, 'WITHSCORES')
    if record[LOG_ADDED_TOTAL] - entry[1] + tokens <= policy.limit then
      high = middle - 1
      entry_time = tonumber(entry[2])
    else
      low = middle + 1
    end
  end
  return entry_time + policy.period
end

-- Removes up to `tokens` from the first entry at or after `debited_at`, and lowers the totals of all later entries.
function log.remove_tokens(policy, record, tokens, debited_at, now)
  if log.count_used(policy, record, now) == 0 or debited_at + policy.period <= now then return end
  local score = format_integer(debited_at)
  local previous_member = redis.call('ZREVRANGEBYSCORE', policy.log_key, '(' .. score, '-inf', 'LIMIT', 0, 1)[1]
  local previous_total = tonumber(previous_member) or record[LOG_EXPIRED_TOTAL]
  local removed_tokens
  rewrite_log(policy, score, function(total)
    removed_tokens = removed_tokens or min(tokens, total - previous_total)
    if total - removed_tokens <= previous_total then return nil end
    return total - removed_tokens
  end)
  record[LOG_ADDED_TOTAL] = record[LOG_ADDED_TOTAL] - (removed_tokens or 0)
  record[LOG_LAST_AT] = tonumber(redis.call('ZRANGE', policy.log_key, -1, -1, 'WITHSCORES')[2]) or record[LOG_LAST_AT]
end

-- The meters, by the first character of a policy's signature.
local meters = {
  b = bucket,
  f = create_window_meter(fixed),
  c = create_window_meter(fixed),
  w = create_window_meter(sliding),
  s = create_window_meter(segmented),
  l = create_window_meter(log),
}

