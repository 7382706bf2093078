-- Renews or releases one instance's lease. tests/ledger_model.rs is a model of this script, and docs/redis-format.md
-- specifies both keys. Fractions are in parts per million, and times in milliseconds.
--
-- KEYS[1]  the share list of versions 0.1 and 0.2, which this script only reads
-- KEYS[2]  the ledger
-- ARGV[1]  the instance's ID
-- ARGV[2]  six doubles: the sequence number; the rate, burst and fallback fractions that the instance may still be
--          using; and its demand for the rate and the burst, or -1 to release the lease
-- ARGV[3]  optionally, a time that replaces the server's clock
--
-- Returns the granted rate, burst and fallback fractions, and the number of instances.
--
-- Instances of version 0.2 update the same ledger during a rolling deploy, so no field may move. They ignore the last
-- field of an entry and of the summary, and omit it when they write. They also count the fallback fractions of expired
-- instances as reserved.

local FORMAT_VERSION = 1
local WHOLE = 1000000
-- How long a share stays reserved after a renewal.
local LEASE_DURATION = 2000
-- How long an instance counts towards the fleet's size after its last renewal.
local RETENTION_DURATION = 60000
-- A longer time without any renewal means that Redis was unavailable.
local MAX_RENEWAL_GAP = 1000
-- The sum of the fallback fractions while other instances, unknown to the ledger, may hold all of the limit.
local PROVISIONAL_FALLBACK = WHOLE / 16
local ENTRY_FORMAT = '<dddddddd'
local SUMMARY_FORMAT = '<dddddddddddddddddd'

local redis_call, pack_struct, unpack_struct = redis.call, struct.pack, struct.unpack
local floor, min, max = math.floor, math.min, math.max

-- Unpacks the doubles of `value`. If version 0.2 wrote it, the last one is 0.
local function unpack_record(format, value)
  if #value < 8 * (#format - 1) then value = value .. pack_struct('<d', 0) end
  return unpack_struct(format, value)
end

local legacy_list_key, ledger_key = KEYS[1], KEYS[2]
local instance_id = ARGV[1]
local sequence, held_rate, held_burst, held_fallback, rate_demand, burst_demand = unpack_struct('<dddddd', ARGV[2])
local is_release = rate_demand < 0

local clock = tonumber(ARGV[3])
if not clock then
  local time = redis_call('TIME')
  clock = time[1] * 1000 + floor(time[2] / 1000)
end

local stored_summary, stored_entry = unpack(redis_call('HMGET', ledger_key, 'summary', instance_id))
local is_newer_ledger = stored_summary and unpack_struct('<d', stored_summary) ~= FORMAT_VERSION
if is_newer_ledger or (redis_call('HGET', legacy_list_key, 'format') or '1') ~= '1' then
  return redis.error_reply('ERR this lease is stored in a newer format')
end

-- The summary, which lets most renewals run without reading every entry.
local last_clock = clock -- the server's clock at the last renewal
local now = clock -- the ledger's own time, which all times below use
local recomputed_at -- when the sums and levels were last recomputed
local state_lost_at = 0 -- when a loss of state was last detected
local uncertain_at = 0 -- when the ledger was last found to be possibly incomplete
local unreported_fallback = 0 -- the fallback fractions that no instance reported after a loss
local instance_count -- the instances with an unexpired lease
local reserved_rate, reserved_burst, reserved_fallback -- the sums over those instances
local rate_level, rate_surplus, burst_level, burst_surplus -- the results of `divide_max_min`
local fallback_level -- the result of `compute_fallback_level`
local created_at = now -- when the ledger was created
if stored_summary then
  -- The first field is the format. The ninth is used only by version 0.2, to count instances of version 0.1.
  local _
  _, last_clock, now, recomputed_at, state_lost_at, uncertain_at, unreported_fallback, instance_count, _,
    reserved_rate, reserved_burst, reserved_fallback, rate_level, rate_surplus, burst_level, burst_surplus,
    fallback_level, created_at = unpack_record(SUMMARY_FORMAT, stored_summary)
end

-- The ledger's time never decreases. For a caller that holds a share it advances by at most one lease duration, so
-- that a forward step of the clock does not remove the entries of unreachable instances.
local holds_share = held_rate + held_burst > 0
now = now + min(max(clock - last_clock, 0), holds_share and LEASE_DURATION or RETENTION_DURATION)

local renewed_at, recorded_sequence, recorded_rate, recorded_burst, recorded_fallback = 0, 0, 0, 0, 0
local joined_at = now
if stored_entry then
  local _
  renewed_at, recorded_sequence, recorded_rate, recorded_burst, recorded_fallback, _, _, joined_at =
    unpack_record(ENTRY_FORMAT, stored_entry)
end
if recorded_sequence > sequence then
  return redis.error_reply('ERR a renewal with a higher sequence number was already applied')
end

-- When Redis is out of memory, it lets a script write only if the first write is a deletion. This no-op makes that true
-- of every renewal. If only some succeeded, they would take over shares that the other instances still use.
redis_call('HDEL', ledger_key, '')

-- An instance that holds more than the ledger records proves that state was lost. After a gap in the renewals, the
-- other instances' usage is unknown. In both cases, the ledger only confirms held fractions for one lease duration.
if held_fallback > recorded_fallback or not stored_entry and holds_share then
  state_lost_at = now
  uncertain_at = now
elseif clock - last_clock > MAX_RENEWAL_GAP then
  uncertain_at = now
elseif renewed_at + LEASE_DURATION > now and (held_rate > recorded_rate or held_burst > recorded_burst) then
  uncertain_at = now
end
if now >= state_lost_at + RETENTION_DURATION then unreported_fallback = 0 end

-- A new ledger may replace a lost one, which only the renewal of an earlier instance reveals.
local is_provisional = state_lost_at == 0 and now < created_at + LEASE_DURATION
local fallback_capacity = is_provisional and PROVISIONAL_FALLBACK or WHOLE

-- Returns the fraction that even an idle instance receives: 0.5% of the limit, divided among the instances.
local function compute_min_fraction()
  return max(floor(WHOLE / 200 / instance_count), 1)
end

-- Divides the limit by max-min fairness. Returns the level at which demands are capped, and each instance's equal part
-- of what remains if all demands are met.
local function divide_max_min(demands)
  local remaining = WHOLE
  local min_fraction = compute_min_fraction()
  table.sort(demands)
  for index = 1, instance_count do
    local demand = max(demands[index], min_fraction)
    local unserved_count = instance_count - index + 1
    if demand * unserved_count >= remaining then return floor(remaining / unserved_count), 0 end
    remaining = remaining - demand
  end
  return WHOLE, floor(remaining / instance_count)
end

-- Returns the largest number of instances that ran together, given when each joined and when each expired one last
-- renewed. An instance that crashed does not overlap with its replacement.
local function compute_fleet_size(join_times, end_times)
  local fleet_size = instance_count
  if #end_times == 0 then return fleet_size end
  table.sort(join_times)
  table.sort(end_times)
  local joined_count = 0
  for index, end_time in ipairs(end_times) do
    while joined_count < #join_times and join_times[joined_count + 1] <= end_time do joined_count = joined_count + 1 end
    fleet_size = max(fleet_size, joined_count - (index - 1))
  end
  return fleet_size
end

-- Returns an equal part of the limit for the fleet's size, so that k of n partitioned instances add at most k/n. A loss
-- of state hides such instances, but the largest reported fraction still reflects the earlier size.
local function compute_fallback_level(fleet_size, max_fallback)
  local reported_level = floor(max(WHOLE - unreported_fallback, PROVISIONAL_FALLBACK) / fleet_size)
  return min(floor(fallback_capacity / fleet_size), max(reported_level, max_fallback))
end

-- Returns the sum of the unexpired shares that an earlier version stored in the list for instances outside the ledger.
local function sum_legacy_shares(is_in_ledger)
  local sum = 0
  local fields = redis_call('HGETALL', legacy_list_key)
  for index = 1, #fields, 2 do
    if not is_in_ledger[fields[index]] then
      local share, expires_at = string.match(fields[index + 1], '(%d+) %d+ (%d+)')
      -- An expiry beyond the retention duration was written before the clock stepped back.
      if share and expires_at + 0 > clock and expires_at - clock <= RETENTION_DURATION then sum = sum + share end
    end
  end
  return sum
end

-- Recomputes the sums over all instances except the caller, and the levels from all demands.
local function recompute_summary()
  local rate_demands, burst_demands = { rate_demand }, { burst_demand }
  local is_in_ledger = { [instance_id] = true }
  local join_times, end_times = { joined_at }, {}
  local max_fallback = held_fallback
  recomputed_at = now
  instance_count = 1
  reserved_rate, reserved_burst, reserved_fallback = 0, 0, 0
  local fields = redis_call('HGETALL', ledger_key)
  for index = 1, #fields, 2 do
    local id = fields[index]
    if id ~= instance_id and id ~= 'summary' then
      local entry_renewed_at, _, rate, burst, fallback, entry_rate_demand, entry_burst_demand, entry_joined_at =
        unpack_record(ENTRY_FORMAT, fields[index + 1])
      if entry_renewed_at + RETENTION_DURATION > now then
        is_in_ledger[id] = true
        join_times[#join_times + 1] = entry_joined_at
        if fallback > max_fallback then max_fallback = fallback end
      end
      if entry_renewed_at + LEASE_DURATION > now then
        instance_count = instance_count + 1
        reserved_rate = reserved_rate + rate
        reserved_burst = reserved_burst + burst
        reserved_fallback = reserved_fallback + fallback
        rate_demands[instance_count] = entry_rate_demand
        burst_demands[instance_count] = entry_burst_demand
      elseif is_in_ledger[id] then
        -- The instance has either crashed, or is partitioned and uses its fallback fraction.
        end_times[#end_times + 1] = entry_renewed_at
      else
        redis_call('HDEL', ledger_key, id)
      end
    end
  end

  local legacy_share = sum_legacy_shares(is_in_ledger)
  reserved_rate = reserved_rate + legacy_share
  reserved_burst = reserved_burst + legacy_share
  fallback_level = compute_fallback_level(compute_fleet_size(join_times, end_times), max_fallback)
  rate_level, rate_surplus = divide_max_min(rate_demands)
  burst_level, burst_surplus = divide_max_min(burst_demands)
end

-- Recomputing takes time proportional to the number of instances, so its interval grows in the same proportion. After
-- either branch, the sums exclude the caller.
if not recomputed_at or now - recomputed_at >= floor(instance_count / 4) then
  recompute_summary()
elseif renewed_at + LEASE_DURATION > recomputed_at then
  reserved_rate = reserved_rate - recorded_rate
  reserved_burst = reserved_burst - recorded_burst
  reserved_fallback = reserved_fallback - recorded_fallback
end

local is_confirm_only = now < uncertain_at + LEASE_DURATION

-- Returns the fraction to grant, given the caller's `fair` and `held` fractions and the sum `reserved` for the others.
local function grant_fraction(fair, held, reserved)
  if not is_confirm_only then return min(fair, max(WHOLE - reserved, held)) end
  if held + reserved <= WHOLE then return held end
  return min(held, fair)
end

local rate, burst, fallback = 0, 0, 0
if is_release then
  redis_call('HDEL', ledger_key, instance_id)
  if redis_call('HLEN', ledger_key) <= 1 then
    redis_call('DEL', ledger_key)
    return { 0, 0, 0, instance_count }
  end
else
  local min_fraction = compute_min_fraction()
  local fair_rate = min(max(rate_demand, min_fraction) + rate_surplus, rate_level)
  local fair_burst = min(max(burst_demand, min_fraction) + burst_surplus, burst_level)
  rate = grant_fraction(fair_rate, held_rate, reserved_rate)
  -- One eighth of the burst is divided like the rate, because a rate is unusable without some burst.
  burst = grant_fraction(floor((7 * fair_burst + fair_rate) / 8), held_burst, reserved_burst)
  -- A held fraction shrinks only to make room for a running instance, whatever level version 0.2 has stored.
  local fair_fallback = max(fallback_level, min(held_fallback, floor(fallback_capacity / instance_count)))
  fallback = grant_fraction(fair_fallback, held_fallback, reserved_fallback + WHOLE - fallback_capacity)

  -- When a fraction shrinks, the difference stays reserved until the instance reports that it holds less.
  recorded_rate = max(rate, held_rate)
  recorded_burst = max(burst, held_burst)
  recorded_fallback = max(fallback, held_fallback)
  reserved_rate = reserved_rate + recorded_rate
  reserved_burst = reserved_burst + recorded_burst
  reserved_fallback = reserved_fallback + recorded_fallback
end

-- After a loss of state, partitioned instances may be using the fallback fractions that nobody reports.
if now < state_lost_at + LEASE_DURATION then unreported_fallback = max(WHOLE - reserved_fallback, 0) end

local summary = pack_struct(SUMMARY_FORMAT, FORMAT_VERSION, clock, now, recomputed_at, state_lost_at, uncertain_at,
  unreported_fallback, instance_count, 0, reserved_rate, reserved_burst, reserved_fallback, rate_level, rate_surplus,
  burst_level, burst_surplus, fallback_level, created_at)
if is_release then
  redis_call('HSET', ledger_key, 'summary', summary)
else
  local entry = pack_struct(ENTRY_FORMAT, now, sequence, recorded_rate, recorded_burst, recorded_fallback, rate_demand,
    burst_demand, joined_at)
  redis_call('HSET', ledger_key, 'summary', summary, instance_id, entry)
  redis_call('PEXPIRE', ledger_key, '60000')
end
return { rate, burst, fallback, instance_count }
