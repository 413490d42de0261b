//! From a thread's registers to the calls that have led there.
//!
//! gimli evaluates the call frame information that compilers leave for exceptions, so no frame pointer
//! is needed. Code without that, as from a just-in-time compiler, is followed by its frame pointer.

use super::maps::Code;
use super::names::{self, Role};
use super::object::Object;
use crate::os::ptrace::{FP, Registers, SP};
use addr2line::gimli::{
    self, BaseAddresses, CfaRule, DebugFrame, EhFrame, EhFrameHdr, EndianSlice, EvaluationResult,
    FrameDescriptionEntry, NativeEndian, RegisterRule, UnwindContext, UnwindExpression,
    UnwindSection, Value,
};

/// A runaway recursion is followed this far.
const DEPTH: usize = 1 << 13;

/// A damaged expression may loop.
const EXPRESSION_STEPS: u32 = 1000;

/// AArch64 may sign a return address in the bits above these.
const ADDRESS_BITS: u64 = if cfg!(target_arch = "aarch64") { (1 << 48) - 1 } else { u64::MAX };

type Bytes = EndianSlice<'static, NativeEndian>;

/// Reads a word of the thread's memory.
type Word<'a> = &'a dyn Fn(u64) -> Option<u64>;

pub struct Trail<'a> {
    /// The innermost first. The address of a caller lies within its call instruction.
    pub calls: Vec<Code<'a>>,
    /// False if there are outer frames that cannot be found.
    pub is_whole: bool,
}

enum Step {
    /// With whether it was interrupted by a signal, and so has made no call.
    Caller(Box<Registers>, bool),
    Outermost,
    Lost,
}

pub fn walk<'a>(
    mut registers: Registers,
    code_at: impl Fn(u64) -> Option<Code<'a>>,
    word: Word,
) -> Trail<'a> {
    let (mut calls, mut context, mut is_interrupted) = (Vec::new(), UnwindContext::new(), true);
    while calls.len() < DEPTH
        // After a call that never returns, the return address is already another function's.
        && let Some(code) = code_at(registers.pc - u64::from(!is_interrupted))
    {
        let callee = Callee { registers: &registers, word };
        let described = code.object.and_then(|(object, at)| {
            let step = callee.step(object, at, &mut context);
            step.or(object.is_entry(at).then_some(Step::Outermost))
        });
        if let Some(inner) = calls.last().filter(|_| !is_interrupted) {
            calls.extend(skipped_entry(inner, (&code, registers.pc), &code_at, word));
        }
        let returns_from_signal = matches!(described, Some(Step::Caller(_, true)));
        calls.push(Code { returns_from_signal, ..code });
        let (caller, by_signal) = match described.unwrap_or_else(|| callee.follow_frame_pointer()) {
            Step::Caller(caller, by_signal) if caller.pc != 0 => (*caller, by_signal),
            Step::Caller(..) | Step::Outermost => return Trail { calls, is_whole: true },
            Step::Lost => break,
        };
        // Only a signal's handler may be on another stack, and only a leaf may have no frame.
        if !by_signal && !is_interrupted && caller.get(SP) <= registers.get(SP) {
            break;
        }
        (registers, is_interrupted) = (caller, by_signal);
    }
    Trail { calls, is_whole: false }
}

/// A public function of MPI may jump to an inner one, and so leave no frame. Then the caller's
/// instruction before `return_address` still tells which it was.
fn skipped_entry<'a>(
    inner: &Code,
    (caller, return_address): (&Code, u64),
    code_at: impl Fn(u64) -> Option<Code<'a>>,
    word: Word,
) -> Option<Code<'a>> {
    let enters_mpi = inner.role == Role::Mpi && caller.role != Role::Mpi;
    (enters_mpi && cfg!(target_arch = "x86_64")).then_some(())?;
    let entry = code_at(library_call(return_address, word)?)?;
    let name = entry.symbol().filter(|name| names::mpi_call(name, entry.role).is_some());
    (name.is_some() && name != inner.symbol()).then_some(entry)
}

/// The function of another file that an x86-64 instruction has called. Its address is in a slot,
/// which the instruction names either itself or by way of a stub.
fn library_call(return_address: u64, word: Word) -> Option<u64> {
    const END_BRANCH: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
    let bytes = |address: u64| word(address).map(u64::to_le_bytes);
    let from = |end: u64, distance| end.wrapping_add_signed(i32::from_le_bytes(distance).into());
    match bytes(return_address.checked_sub(8)?)? {
        [_, _, 0xff, 0x15, distance @ ..] => word(from(return_address, distance)),
        [_, _, _, 0xe8, distance @ ..] => {
            let stub = from(return_address, distance);
            let jump = stub + if bytes(stub)?.starts_with(&END_BRANCH) { 4 } else { 0 };
            match bytes(jump)? {
                [0xff, 0x25, distance @ .., _, _] => word(from(jump + 6, distance)),
                [0xf2, 0xff, 0x25, distance @ .., _] => word(from(jump + 7, distance)),
                _ => None,
            }
        }
        _ => None,
    }
}

struct Callee<'a> {
    registers: &'a Registers,
    word: Word<'a>,
}

impl Callee<'_> {
    /// Absent if the file does not describe the frame.
    fn step(&self, object: &Object, at: u64, context: &mut UnwindContext<usize>) -> Option<Step> {
        let mut bases = BaseAddresses::default();
        if let Some((address, bytes)) = object.section(".eh_frame") {
            let (section, index) =
                (EhFrame::new(bytes, NativeEndian), object.section(".eh_frame_hdr"));
            bases = bases.set_eh_frame(address).set_eh_frame_hdr(index.map_or(0, |index| index.0));
            let parse = |(_, bytes)| EhFrameHdr::new(bytes, NativeEndian).parse(&bases, 8).ok();
            let index = index.and_then(parse);
            let entry = match index.as_ref().and_then(|index| index.table()) {
                Some(table) => {
                    table.fde_for_address(&section, &bases, at, EhFrame::cie_from_offset)
                }
                None => section.fde_for_address(&bases, at, EhFrame::cie_from_offset),
            };
            if let Ok(entry) = entry {
                return Some(
                    self.apply((&section, &bases), &entry, at, context).unwrap_or(Step::Lost),
                );
            }
        }
        let section = DebugFrame::new(object.section(".debug_frame")?.1, NativeEndian);
        let entry = section.fde_for_address(&bases, at, DebugFrame::cie_from_offset).ok()?;
        self.apply((&section, &bases), &entry, at, context)
    }

    /// Absent if that needs a register or a word that is not known.
    fn apply(
        &self,
        (section, bases): (&impl UnwindSection<Bytes>, &BaseAddresses),
        entry: &FrameDescriptionEntry<Bytes>,
        at: u64,
        context: &mut UnwindContext<usize>,
    ) -> Option<Step> {
        let row = entry.unwind_info_for_address(section, bases, context, at).ok()?;
        let evaluate = |expression: &UnwindExpression<usize>, frame| {
            self.evaluate(expression.get(section).ok()?.evaluation(entry.cie().encoding()), frame)
        };
        let frame = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                self.registers.get(register.0)?.wrapping_add_signed(*offset)
            }
            CfaRule::Expression(expression) => evaluate(expression, None)?,
        };
        let restore = |number: u16| match row.register(gimli::Register(number)) {
            None if number == SP => Some(frame),
            None | Some(RegisterRule::SameValue) => self.registers.get(number),
            Some(RegisterRule::Offset(offset)) => (self.word)(frame.wrapping_add_signed(offset)),
            Some(RegisterRule::ValOffset(offset)) => Some(frame.wrapping_add_signed(offset)),
            Some(RegisterRule::Register(other)) => self.registers.get(other.0),
            Some(RegisterRule::Expression(it)) => (self.word)(evaluate(&it, Some(frame))?),
            Some(RegisterRule::ValExpression(it)) => evaluate(&it, Some(frame)),
            Some(_) => None,
        };
        let return_address = entry.cie().return_address_register();
        if row.register(return_address) == Some(RegisterRule::Undefined) {
            return Some(Step::Outermost);
        }
        let pc = restore(return_address.0)? & ADDRESS_BITS;
        let general = std::array::from_fn(|number| restore(number as u16));
        Some(Step::Caller(Box::new(Registers { pc, general }), entry.is_signal_trampoline()))
    }

    fn evaluate(&self, mut machine: gimli::Evaluation<Bytes>, frame: Option<u64>) -> Option<u64> {
        machine.set_max_iterations(EXPRESSION_STEPS);
        frame.inspect(|&frame| machine.set_initial_value(frame));
        let mut state = machine.evaluate();
        loop {
            state = match state.ok()? {
                EvaluationResult::Complete => break,
                EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                    machine.resume_with_memory(Value::Generic((self.word)(address)?))
                }
                EvaluationResult::RequiresRegister { register, .. } => {
                    // x86-64's stubs for calls into libraries ask for the instruction pointer.
                    let is_pc = cfg!(target_arch = "x86_64") && register == gimli::X86_64::RA;
                    let pc = is_pc.then_some(self.registers.pc);
                    machine.resume_with_register(Value::Generic(
                        pc.or(self.registers.get(register.0))?,
                    ))
                }
                _ => return None,
            };
        }
        match machine.result().first()?.location {
            gimli::Location::Address { address } => Some(address),
            _ => None,
        }
    }

    /// On both processors, a frame pointer leads to the one before, and then the return address.
    fn follow_frame_pointer(&self) -> Step {
        let follow = || {
            let frame = self.registers.get(FP).filter(|&at| Some(at) >= self.registers.get(SP))?;
            let pc = (self.word)(frame.checked_add(8)?).filter(|&pc| pc != 0)? & ADDRESS_BITS;
            let mut caller = Registers { pc, ..Registers::default() };
            caller.general[usize::from(FP)] = (self.word)(frame);
            caller.general[usize::from(SP)] = frame.checked_add(16);
            Some(Step::Caller(Box::new(caller), false))
        };
        follow().unwrap_or(Step::Lost)
    }
}
