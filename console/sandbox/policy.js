// What a network policy says of a host, by the rules of crates/gateway/src/policy/entry.rs.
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

/**
 * The `deny` entries that take something from an entry of `allow`, and whether they leave nothing.
 * @param {Policy} policy @param {string} text
 */
export function denials({ deny }, text) {
  const entry = parse(text);
  const ports = portsOpenedBy(entry);
  const entries = deny.filter((text) => {
    const denied = parse(text);
    const sharesHosts = hostsWithin(entry, denied) || hostsWithin(denied, entry);
    return sharesHosts && (denied.port === null || !ports || ports.includes(denied.port));
  });
  const closed = entries
    .map(parse)
    .filter((denied) => hostsWithin(entry, denied))
    .map(({ port }) => port);
  const whole = closed.includes(null) || (ports?.every((port) => closed.includes(port)) ?? false);
  return { entries, whole };
}

/**
 * What the policy would now say to a look-up, which has no port, or to a connection.
 * @param {Policy} policy @param {{ host: string, port: number | null }} target
 * @returns {{ deniedBy: string | undefined, allowed: boolean }}
 */
export function decide({ allow, deny }, { host, port }) {
  const target = parse(host);
  const deniedBy = deny.find((text) => {
    const entry = parse(text);
    return hostsWithin(target, entry) && (entry.port === null || entry.port === port);
  });
  const opens = (/** @type {Entry} */ entry) =>
    hostsWithin(target, entry) && (port === null || (portsOpenedBy(entry)?.includes(port) ?? true));
  return { deniedBy, allowed: !deniedBy && allow.map(parse).some(opens) };
}
