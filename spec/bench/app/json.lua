-- Decodes an order of about 650 bytes COUNT times, then encodes it as often, and prints the CPU time of each.

local json = require("moonpost").json

local ORDER = table.concat {
  '{"id":1234567890123456789,"number":"SO-2024-018342","status":"paid","placed_at":"2024-05-17T09:41:07Z",',
  '"customer":{"id":90417,"name":"Zoë Müller","email":"zoe.mueller@example.com","vip":false},',
  '"address":{"street":"Lindenstraße 14","city":"Köln","postcode":"50674","country":"DE"},',
  '"items":[{"sku":"KB-7741","title":"Keyboard, tenkeyless","quantity":1,"price":89.9},',
  '{"sku":"MN-2710","title":"Monitor 27\\"","quantity":2,"price":199.99},',
  '{"sku":"CB-0032","title":"USB-C cable, 2 m","quantity":3,"price":7.5}],',
  '"currency":"EUR","total":512.38,"tax":81.81,"coupon":null,"gift":true,"tags":["web","express"],"notes":[],',
  '"delivery":"Leave it with reception"}',
}
local count = math.tointeger(tonumber((...)))

local function microseconds(convert, input)
  collectgarbage()
  local start = os.clock()
  for _ = 1, count do
    convert(input)
  end
  return 1e6 * (os.clock() - start) / count
end

local order = json.decode(ORDER)
assert(order.items[2].price == 199.99 and #json.encode(order) == #ORDER)
local decode, encode = microseconds(json.decode, ORDER), microseconds(json.encode, order)
print(json.encode { bytes = #ORDER, decode = decode, encode = encode })
