// Shows a listing of the API one page at a time, with a search. The address holds both: `q`, and in `after` the cursor
// of each page before this one. A search goes on until it has filled the page.

import { get } from "./api.js";
import { h } from "./dom.js";
import { button } from "./widgets.js";

const ROWS = 50;
const TYPING_MILLISECONDS = 250;

/** `name` is both the API's route and the list in its reply. `filter` gives the route's other parameters. */
export function pager(name, parameters, page, filter = () => ({})) {
  const starts = () => parameters.after?.split("_") ?? [];
  let turn = 0;
  let typing;
  const self = {
    rows: undefined,
    first: undefined,
    next: undefined,
    scanned: 0,
    searching: false,

    async load() {
      const mine = ++turn;
      const query = { ...filter(), q: parameters.q };
      let [rows, cursor, scanned, first] = [[], starts().at(-1), 0];
      for (let searching = true; searching; ) {
        const reply = await get(name, { ...query, cursor, limit: ROWS - rows.length });
        [rows, cursor, scanned] = [[...rows, ...reply[name]], reply.cursor, scanned + (reply.scanned ?? 0)];
        first ??= reply;
        searching = Boolean(cursor) && rows.length < ROWS;
        // A full page has a cursor even if nothing follows it.
        const beyond = cursor && !searching && (await get(name, { ...query, cursor, limit: 1 }));
        if (mine !== turn || !page.isOpen()) return;
        const next = beyond && (beyond.cursor || beyond[name].length) ? cursor : undefined;
        // Rows that are there already stay until all the new ones have come.
        if (!searching || !self.rows || self.searching) Object.assign(self, { rows, first, next, scanned, searching });
        page.draw();
      }
      if (!rows.length && starts().length) page.amend({ after: starts().slice(0, -1).join("_") || undefined });
    },

    searchBox(label, placeholder) {
      const search = (q) => {
        if (!page.isOpen() || q === (parameters.q ?? "")) return;
        turn++;
        self.rows = undefined;
        page.amend({ q, after: undefined });
        page.draw();
      };
      const oninput = ({ target }) => {
        clearTimeout(typing);
        typing = setTimeout(() => search(target.value.trim()), TYPING_MILLISECONDS);
      };
      return h("input", {
        id: "search",
        type: "search",
        value: parameters.q,
        placeholder,
        "aria-label": label,
        oninput,
      });
    },

    controls() {
      const go = (cursors) => () => page.go({ after: cursors.join("_") });
      return (
        !self.searching &&
        Boolean(self.next || parameters.after) &&
        h(
          "div.card-foot",
          h("span.muted", `Page ${starts().length + 1}`),
          button("plain", "Previous", go(starts().slice(0, -1)), { disabled: !parameters.after }),
          button("plain", "Next", go([...starts(), self.next]), { disabled: !self.next }),
        )
      );
    },
  };
  return self;
}
