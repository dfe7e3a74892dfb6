"""Where the command starts. It imports nothing before it can answer Ctrl-C."""

import gc


def main() -> None:
    # Imports make many objects and no garbage. Looking through them is a tenth of a cached command's time.
    gc.set_threshold(50_000)
    try:
        from provisioner import cli

        cli.main()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
