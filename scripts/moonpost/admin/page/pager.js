// Walks through a listing of the API one page at a time. A search goes on until it has filled the page.

import { get } from "./api.js";
import { h } from "./dom.js";
import { button } from "./widgets.js";

const ROWS = 50;

/** `name` is both the API's route and the list in its reply. */
export function pager(name, parameters, page) {
  const starts = [undefined];
  let turn = 0;
  const self = {
    rows: undefined,
    next: undefined,
    scanned: 0,
    searching: false,

    stop: () => turn++,

    async load(fresh) {
      const mine = ++turn;
      if (fresh) starts.length = 1;
      let [rows, cursor, scanned] = [[], starts.at(-1), 0];
      do {
        const reply = await get(name, { ...parameters, cursor, limit: ROWS - rows.length });
        if (mine !== turn || !page.isOpen()) return;
        [rows, cursor, scanned] = [[...rows, ...reply[name]], reply.cursor, scanned + reply.scanned];
        Object.assign(self, { rows, next: cursor, scanned, searching: Boolean(cursor) && rows.length < ROWS });
        page.draw();
      } while (self.searching);
      if (!rows.length && starts.length > 1) await (starts.pop(), self.load());
    },

    controls() {
      const go = (change) => () => (change(), page.load(self.load));
      return (
        !self.searching &&
        (self.next || starts.length > 1) &&
        h(
          "div.card-foot",
          h("span.muted", `Page ${starts.length}`),
          button(
            "plain",
            "Previous",
            go(() => starts.length > 1 && starts.pop()),
            { disabled: starts.length === 1 },
          ),
          button(
            "plain",
            "Next",
            go(() => starts.at(-1) !== self.next && starts.push(self.next)),
            { disabled: !self.next },
          ),
        )
      );
    },
  };
  return self;
}
