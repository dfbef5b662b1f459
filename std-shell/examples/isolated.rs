//! Runs machine code in a second process, survives its crash, and carries on in a fresh one.

use jitport::controller::{self, ControllerError, Launcher};

cfg_select! {
    target_arch = "x86_64" => {
        const INCREMENT: &[u8] = &[0x8d, 0x47, 0x01, 0xc3]; // lea eax, [rdi + 1]; ret
        const TRAP: &[u8] = &[0x0f, 0x0b]; // ud2
    }
    target_arch = "aarch64" => {
        const INCREMENT: &[u8] = &[0, 4, 0, 0x11, 0xc0, 3, 0x5f, 0xd6]; // add w0, w0, 1; ret
        const TRAP: &[u8] = &[0; 4]; // udf 0
    }
}

fn main() -> Result<(), ControllerError> {
    controller::serve_if_spawned();
    let launcher = Launcher::this_program();

    for code in [INCREMENT, TRAP, INCREMENT] {
        let executor = launcher.spawn()?;
        let function = executor.load(code)?;
        match executor.run_int(function.addr(), 41) {
            Ok(result) => println!("it returned {result}"),
            Err(ControllerError::Died(death)) => println!("it died: {death}"),
            Err(other) => return Err(other),
        }
    }
    Ok(())
}
