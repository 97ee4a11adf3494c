// Turns totals, read now and then, into rates.

/** Rates are averaged over about this long, which steadies slow traffic. */
const SPAN_MS = 6000;
/** Two readings closer than this give too rough a rate. */
const MIN_SPAN_MS = 500;

export class Rates {
  /** @type {{at: number, totals: Map<string, number>}[]} Oldest first. */
  #readings = [];

  /** @param {Map<string, number>} totals */
  record(totals) {
    const at = performance.now();
    const recent = (/** @type {{at: number}} */ reading) => at - reading.at <= SPAN_MS;
    // The reading before this one stays however old it is, so that slow replies still give a rate.
    this.#readings = [...this.#readings.slice(0, -1).filter(recent), ...this.#readings.slice(-1), { at, totals }];
  }

  /** Forgets every reading, after a gap across which an average would mislead. */
  clear() {
    this.#readings = [];
  }

  /**
   * Per second, or `undefined` if the total has been read only once.
   * @param {string} name
   */
  of(name) {
    const last = this.#readings.at(-1);
    const total = last?.totals.get(name) ?? 0;
    // A total falls when weir restarts or a rule goes. Readings from before that are passed over.
    const first = this.#readings.find((reading) => (reading.totals.get(name) ?? Infinity) <= total);
    if (!first || !last || last.at - first.at < MIN_SPAN_MS) return undefined;
    return ((total - (first.totals.get(name) ?? 0)) * 1000) / (last.at - first.at);
  }
}
