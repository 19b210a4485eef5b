// Preloaded into npm's servers, which would otherwise listen on every interface.
const dns = require("node:dns");
const net = require("node:net");

const HOST = "127.0.0.1";
const listen = net.Server.prototype.listen;
net.Server.prototype.listen = function (...args) {
  if (!/^\d+$/.test(String(args[0]))) return listen.apply(this, args);
  // Given a host, Node binds only after a lookup, but these servers read their port as soon as listen returns.
  const lookup = dns.lookup;
  dns.lookup = (_host, options, done) =>
    options?.all ? done(null, [{ address: HOST, family: 4 }]) : (done ?? options)(null, HOST, 4);
  try {
    return listen.call(this, Number(args[0]), HOST, ...args.filter((each) => typeof each === "function"));
  } finally {
    dns.lookup = lookup;
  }
};
