-- One event. KEYS: the unit's hash, and the hash of every arm's sums for events of this name.
-- ARGV: the name, then an exposure's experiment and variant, or a purchase's value.
-- Values are packed, so that an event takes four calls however many experiments its unit is in.
local name = ARGV[1]
local stored = redis.call('HMGET', KEYS[1], 'arms', name)
local arms = stored[1] and cmsgpack.unpack(stored[1]) or {}

if name == 'exposure' then
  if redis.call('HSETNX', KEYS[1], '/' .. ARGV[2], '') == 1 then
    arms[#arms + 1] = ARGV[2] .. '/' .. ARGV[3]
    redis.call('HSET', KEYS[1], 'arms', cmsgpack.pack(arms))
    redis.call('HINCRBY', KEYS[2], arms[#arms], 1)
  end
  return
end
if #arms == 0 then return end

local totals = stored[2] and cmsgpack.unpack(stored[2]) or {}
local sums, changes, value = redis.call('HMGET', KEYS[2], unpack(arms)), {}, tonumber(ARGV[2])
local encode, decode, zeros = struct.pack, struct.unpack, string.rep('\0', 56)
for i = 1, #arms do
  changes[2 * i - 1] = arms[i]
  if name == 'purchase' then
    local count, old = totals[2 * i - 1] or 0, totals[2 * i] or 0
    local new = old + value
    local converted, n1, n2, n3, v1, v2, v3 = decode('<ddddddd', sums[i] or zeros)
    totals[2 * i - 1], totals[2 * i] = count + 1, new
    changes[2 * i] = encode('<ddddddd', count == 0 and converted + 1 or converted,
      n1 + 1, n2 + 2 * count + 1, n3 + 3 * count * (count + 1) + 1,
      v1 + value, v2 + new * new - old * old, v3 + new * new * new - old * old * old)
  else
    local count = totals[i] or 0
    local n1, n2, n3 = decode('<ddd', sums[i] or zeros)
    totals[i] = count + 1
    changes[2 * i] = encode('<ddd', n1 + 1, n2 + 2 * count + 1, n3 + 3 * count * (count + 1) + 1)
  end
end
redis.call('HSET', KEYS[1], name, cmsgpack.pack(totals))
redis.call('HSET', KEYS[2], unpack(changes))
