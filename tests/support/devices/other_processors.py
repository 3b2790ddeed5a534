"""The cpu device as it is on other processors, with plain IR of the same meaning in the place of their instructions."""

import re

from nnet.devices.cpu import CpuDevice
from nnet.devices.cpu.host import Host

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = "+avx,+avx2,+fma"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512vl,+avx512dq"
HOSTS = {
    "avx2": Host(X86, "haswell", AVX2),
    "avx-vnni": Host(X86, "alderlake", f"{AVX2},+avxvnni"),
    "avx512": Host(X86, "skylake-avx512", AVX512),
    "avx512-vnni": Host(X86, "znver4", f"{AVX512},+avx512vnni,+avx512bf16"),
    "arm": Host(ARM, "neoverse-n1", "+neon,+dotprod"),
}


class Body:
    """Lines of IR, over vectors of `size` results."""

    def __init__(self, size):
        self.size, self.lines = size, []

    def vector(self, kind):
        return f"<{self.size} x {kind}>"

    def let(self, text):
        self.lines.append(f"%t{len(self.lines)} = {text}")
        return f"%t{len(self.lines) - 1}"

    def term(self, argument, kind, number, of, narrow, extend, wide):
        """Element `number` of each run of `of` in the argument, made wide."""
        whole = f"<{self.size * of} x {narrow}>"
        order = ", ".join(f"i32 {of * lane + number}" for lane in range(self.size))
        elements = self.let(f"bitcast {kind} {argument} to {whole}")
        picked = self.let(f"shufflevector {whole} {elements}, {whole} poison, {self.vector('i32')} <{order}>")
        return self.let(f"{extend} {self.vector(narrow)} {picked} to {self.vector(wide)}")

    def dot(self, total, factors, kind, of, narrow, first_is):
        ints = self.vector("i32")
        for number in range(of):
            a = self.term(factors[0], kind, number, of, narrow, first_is, "i32")
            b = self.term(factors[1], kind, number, of, narrow, "sext", "i32")
            total = self.let(f"add {ints} {total}, {self.let(f'mul {ints} {a}, {b}')}")
        return total


def pmaddubsw(body, kinds):
    ints = body.vector("i32")
    total = body.dot("zeroinitializer", ["%a0", "%a1"], kinds[0], 2, "i8", "zext")
    for comparison, limit in (("sgt", 32767), ("slt", -32768)):
        is_past = body.let(f"icmp {comparison} {ints} {total}, splat (i32 {limit})")
        total = body.let(f"select {body.vector('i1')} {is_past}, {ints} splat (i32 {limit}), {ints} {total}")
    return body.let(f"trunc {ints} {total} to {body.vector('i16')}")


def pmaddwd(body, kinds):
    return body.dot("zeroinitializer", ["%a0", "%a1"], kinds[0], 2, "i16", "sext")


def vpdpbusd(body, kinds):
    return body.dot("%a0", ["%a1", "%a2"], kinds[1], 4, "i8", "zext")


def vpdpwssd(body, kinds):
    return body.dot("%a0", ["%a1", "%a2"], kinds[1], 2, "i16", "sext")


def sdot(body, kinds):
    return body.dot("%a0", ["%a1", "%a2"], kinds[1], 4, "i8", "sext")


def vdpbf16ps(body, kinds):
    ints, floats, total = body.vector("i32"), body.vector("float"), "%a0"
    for number in (1, 0):
        halves = [body.term(argument, kinds[1], number, 2, "i16", "zext", "i32") for argument in ("%a1", "%a2")]
        bits = [body.let(f"shl {ints} {half}, splat (i32 16)") for half in halves]
        a, b = (body.let(f"bitcast {ints} {each} to {floats}") for each in bits)
        total = body.let(f"fadd {floats} {total}, {body.let(f'fmul {floats} {a}, {b}')}")
    return total


def vcvtne2ps2bf16(body, kinds):
    """The second operand fills the lower half. Ties go to the even."""
    ints, order = body.vector("i32"), ", ".join(f"i32 {lane}" for lane in range(body.size))
    joined = body.let(f"shufflevector {kinds[0]} %a1, {kinds[0]} %a0, {ints} <{order}>")
    bits = body.let(f"bitcast {body.vector('float')} {joined} to {ints}")
    is_odd = body.let(f"and {ints} {body.let(f'lshr {ints} {bits}, splat (i32 16)')}, splat (i32 1)")
    raised = body.let(f"add {ints} {body.let(f'add {ints} {bits}, splat (i32 32767)')}, {is_odd}")
    return body.let(f"trunc {ints} {body.let(f'lshr {ints} {raised}, splat (i32 16)')} to {body.vector('i16')}")


MEANINGS = {
    r"pmadd\.?ub": pmaddubsw,
    r"pmadd\.?w": pmaddwd,
    "vpdpbusd": vpdpbusd,
    "vpdpwssd": vpdpwssd,
    "sdot": sdot,
    "dpbf16ps": vdpbf16ps,
    "cvtne2ps2bf16": vcvtne2ps2bf16,
}


def with_plain_instructions(source):
    def define(declaration):
        result, size, name, parameters = declaration.groups()
        (meaning,) = (function for pattern, function in MEANINGS.items() if re.search(pattern, name))
        kinds, body = parameters.split(", "), Body(int(size))
        value = meaning(body, kinds)
        head = ", ".join(f"{kind} %a{number}" for number, kind in enumerate(kinds))
        return "\n".join(
            [f"define private {result} @plain.{name}({head}) {{", *body.lines, f"ret {result} {value}", "}"]
        )

    source = re.sub(r'"target-features"="[^"]*"', "", source).replace("bfloat", "i16")
    source = re.sub(r"@llvm\.(x86|aarch64)\.", "@plain.", source)
    return re.sub(r"declare (<(\d+) x \w+>) @plain\.(\S+)\((.*)\)", define, source)


class OtherProcessor(CpuDevice):
    """Its code is written for that host, and compiled for this one."""

    @property
    def host(self):
        return HOSTS[self.name]

    def function(self, write_source, *settings):
        key = (write_source, *settings)
        if key not in self._functions:
            self._functions[key] = self.compiler.build(self.translated(write_source(*settings, self.host)))
        return self._functions[key]

    def translated(self, source):
        return with_plain_instructions(source)
