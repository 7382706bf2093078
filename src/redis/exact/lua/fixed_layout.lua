-- A fixed-size encoding of the most common state: one record, with no skew, no pause and no pending tokens.
--
-- It is valid MessagePack in which every variable number is an int64, so each field has a fixed offset, and `struct`
-- can decode it without allocating a table:
--
--   header     array of 5, format 1, int64 tag
--   time
--   prefix     skew 0, paused until 0, the record's array tag, the signature, int64 tag
--   record     FULL_AT, STALE_AT, USED_TOKENS, PENDING_TOKENS as a one-byte 0, and the meter's four or five fields

local INT64_TAG = 211
local STATE_HEADER = string.char(149, 1, INT64_TAG)
local NO_PENDING_TOKENS = string.char(0, INT64_TAG)

-- Adds the layout to `policy`, unless it is a segmented window, whose records vary in length.
local function add_fixed_layout(policy, kind)
  if kind == 's' then return end
  -- Only a sliding log has a tenth field.
  local extra_field_count = kind == 'l' and 1 or 0
  policy.field_count = 9 + extra_field_count
  policy.record_prefix =
    string.char(0, 0, 144 + policy.field_count) .. cmsgpack.pack(policy.signature) .. string.char(INT64_TAG)
  local prefix_size = #policy.record_prefix
  policy.decode_format = '>c3i8c' .. prefix_size .. 'i8xi8xi8xxi8xi8xi8xi8' .. string.rep('xi8', extra_field_count)
  policy.encode_format = '>c0i8c0i8Bi8Bi8c0i8Bi8Bi8Bi8' .. string.rep('Bi8', extra_field_count)
  -- Decodes only the update time, the tokens and the fraction of a bucket with a nonzero rate. One wide integer skips
  -- the fields before them faster than 28 padding bytes.
  policy.bucket_decode_format =
    kind == 'b' and policy.count > 0 and '>c3i8c' .. prefix_size .. 'I28i8xi8xi8'
  policy.encoded_size = 74 + prefix_size + 9 * extra_field_count
end

-- Decodes `value` into `record` and returns the key's time. Returns nil if `value` is not in the layout of `policy`.
-- Fields 6 to 10 are those of the meter.
local function decode_fixed_layout(policy, record, value)
  if #value ~= policy.encoded_size then return nil end
  local header, time, prefix
  header, time, prefix, record[FULL_AT], record[STALE_AT], record[USED_TOKENS],
    record[6], record[7], record[8], record[9], record[10] = unpack_struct(policy.decode_format, value)
  if header ~= STATE_HEADER or prefix ~= policy.record_prefix then return nil end
  return time
end

local function encode_fixed_layout(policy, record, time)
  return pack_struct(policy.encode_format, STATE_HEADER, time, policy.record_prefix,
    record[FULL_AT], INT64_TAG, record[STALE_AT], INT64_TAG, record[USED_TOKENS], NO_PENDING_TOKENS,
    record[6], INT64_TAG, record[7], INT64_TAG, record[8], INT64_TAG, record[9], INT64_TAG, record[10])
end

