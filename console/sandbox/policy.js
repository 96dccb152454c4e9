// What a network policy says of a host, by the rules of crates/gateway/src/policy/.
// It only chooses the console's words. The gateway decides.

const WEB_PORTS = [80, 443];

/**
 * @typedef {object} Entry
 * @property {string} hosts `*`, a name, `*.domain`, or the leading bits of an IPv4 range.
 * @property {boolean} isRange
 * @property {number | null} port
 */

/** @param {string} text @returns {Entry} */
function parse(text) {
  const [, host = text, digits] = text.match(/^([^:]*):(\d+)$/) ?? [];
  const port = digits ? Number(digits) : null;
  const [, address, length = 32] = host.match(/^(\d+\.\d+\.\d+\.\d+)(?:\/(\d+))?$/) ?? [];
  if (address) {
    const bits = address.split(".").map((part) => Number(part).toString(2).padStart(8, "0"));
    return { hosts: bits.join("").slice(0, Number(length)), isRange: true, port };
  }
  const [, wildcard = "", name = ""] = host.match(/^(\*\.?)?(.*?)\.?$/) ?? [];
  // A URL applies case folding and IDNA.
  const hosts = wildcard + (URL.parse(`http://${name}`)?.hostname ?? name);
  return { hosts, isRange: false, port };
}

/** @param {Entry} entry @param {Entry} wider */
function hostsWithin(entry, wider) {
  if (wider.hosts === "*") return true;
  if (entry.isRange !== wider.isRange) return false;
  if (wider.isRange) return entry.hosts.startsWith(wider.hosts);
  if (wider.hosts.startsWith("*.")) return entry.hosts.endsWith(wider.hosts.slice(1));
  return entry.hosts === wider.hosts;
}

/** In `allow`, a name without a port means the web's. @param {Entry} entry Null for all. */
function portsOpenedBy({ hosts, isRange, port }) {
  if (port !== null) return [port];
  return isRange || hosts === "*" ? null : WEB_PORTS;
}

/** @param {Entry} entry @param {Entry} other Whether `entry` is the more specific. */
function outranks(entry, other) {
  /** @param {Entry} it */
  const specificity = ({ hosts, isRange }) => {
    if (isRange) return hosts.length + 1;
    return hosts.startsWith("*") ? hosts.length - 1 : Number.POSITIVE_INFINITY;
  };
  const [own, others] = [specificity(entry), specificity(other)];
  return own === others ? entry.port !== null && other.port === null : own > others;
}

/**
 * Those of `rivals` that take something from an entry of `allow`, and whether they leave nothing.
 * @param {string[]} rivals @param {Entry} entry
 */
function overlaps(rivals, entry) {
  const ports = portsOpenedBy(entry);
  const entries = rivals.filter((text) => {
    const rival = parse(text);
    const sharesHosts = hostsWithin(entry, rival) || hostsWithin(rival, entry);
    return sharesHosts && (rival.port === null || !ports || ports.includes(rival.port));
  });
  const closed = entries
    .map(parse)
    .filter((rival) => hostsWithin(entry, rival))
    .map(({ port }) => port);
  const whole = closed.includes(null) || (ports?.every((port) => closed.includes(port)) ?? false);
  return { entries, whole };
}

/** The `deny` entries that win over an entry of `allow`. @param {Policy} policy @param {string} text */
export function denials({ deny }, text) {
  return overlaps(deny, parse(text));
}

/** The `ask` entries that win over an entry of `allow`. @param {Policy} policy @param {string} text */
export function asks({ ask = [] }, text) {
  const entry = parse(text);
  return overlaps(
    ask.filter((it) => !outranks(entry, parse(it))),
    entry,
  );
}

/** @typedef {{ host: string, port: number | null }} Target A look-up has no port. */

/** @param {string} text An entry, for which no port means all. @param {Target} target */
function covers(text, { host, port }) {
  const entry = parse(text);
  return hostsWithin(parse(host), entry) && (entry.port === null || entry.port === port);
}

/**
 * What the policy would now say to a look-up or a connection.
 * @param {Policy} policy @param {Target} target
 * @returns {{ deniedBy?: string, askedBy?: string, allowed: boolean }}
 */
export function decide({ allow, deny, ask = [] }, target) {
  const { host, port } = target;
  const deniedBy = deny.find((text) => covers(text, target));
  if (deniedBy) return { deniedBy, allowed: false };
  const hasHost = (/** @type {Entry} */ entry) => hostsWithin(parse(host), entry);
  const opening = allow
    .map(parse)
    .filter((it) => hasHost(it) && (port === null || (portsOpenedBy(it)?.includes(port) ?? true)));
  const askedBy = ask
    .filter((text) => (port === null ? hasHost(parse(text)) : covers(text, target)))
    .find((text) => !opening.some((entry) => outranks(entry, parse(text))));
  return { askedBy, allowed: !askedBy && opening.length > 0 };
}

/**
 * What the decision `always` changes, as `Rules::approving` does: the entry that it adds to `allow`
 * and removes from `ask`, and the request rule that it adds. Paths are not matched here, so that
 * rule is certain only if nothing else can have held the request.
 * @param {Policy} policy @param {Approval} approval
 */
export function approving(policy, { host, port, method }) {
  const target = { host, port };
  const exact = `${host}:${port}`;
  const isAsked = Boolean(decide(policy, target).askedBy);
  const isExact = (/** @type {string} */ it) =>
    JSON.stringify(parse(it)) === JSON.stringify(parse(exact));
  const asking = policy.requests?.filter((it) => it.action === "ask" && covers(it.host, target));
  const hasPort = asking?.every((it) => parse(it.host).port !== null);
  return {
    added: isAsked ? exact : null,
    removed: policy.ask?.filter(isExact) ?? [],
    rule: method && asking?.length ? { host: hasPort ? exact : host, isCertain: !isAsked } : null,
  };
}
