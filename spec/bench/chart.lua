-- Draws a bar chart as SVG.

local WIDTH, LABELS, LONGEST, TOP, ROW = 760, 250, 420, 52, 34

local function escaped(label)
  return (label:gsub("[&<>]", { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;" }))
end

local function grouped(value)
  return (("%.0f"):format(value):reverse():gsub("(%d%d%d)", "%1,"):reverse():gsub("^,", ""))
end

return function(title, bars)
  local height, largest, lines = TOP + #bars * ROW + 10, 0, {}
  local function add(format, ...)
    lines[#lines + 1] = format:format(...)
  end
  for _, bar in ipairs(bars) do
    largest = math.max(largest, bar.value)
  end
  add(
    '<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %d %d"',
    WIDTH,
    height,
    WIDTH,
    height
  )
  add '  role="img" font-family="sans-serif" font-size="14" fill="#1f2328">'
  add("<title>%s</title>", escaped(title))
  add '<rect width="100%%" height="100%%" rx="6" fill="#ffffff"/>'
  add('<text x="16" y="30" font-weight="bold">%s</text>', escaped(title))
  for index, bar in ipairs(bars) do
    local y, length = TOP + (index - 1) * ROW, LONGEST * bar.value / largest
    local colour = bar.ours and "#3b5bdb" or "#adb5bd"
    add('<text x="%d" y="%d" text-anchor="end">%s</text>', LABELS - 10, y + 17, escaped(bar.label))
    add('<rect x="%d" y="%d" width="%.1f" height="24" rx="2" fill="%s"/>', LABELS, y, length, colour)
    add('<text x="%.1f" y="%d">%s</text>', LABELS + length + 8, y + 17, grouped(bar.value))
  end
  add "</svg>\n"
  return table.concat(lines, "\n")
end
