// The rows that an operator has ticked. They last through the pages of one listing, and through a look at a record.

import { h } from "./dom.js";

let [listing, ticked] = [undefined, new Map()];

/** Each row is kept as it was when ticked, so that an action can be refused if it has changed since. */
export function selection(name, key, redraw) {
  if (name !== listing) [listing, ticked] = [name, new Map()];
  const rows = ticked;
  return {
    rows: () => [...rows.values()],
    clear: () => (rows.clear(), redraw()),
    box: (label, some) =>
      h("input", {
        type: "checkbox",
        "aria-label": label,
        checked: some.every((one) => rows.has(key(one))),
        onchange({ target }) {
          some.forEach((one) => (target.checked ? rows.set(key(one), one) : rows.delete(key(one))));
          redraw();
        },
      }),
  };
}
