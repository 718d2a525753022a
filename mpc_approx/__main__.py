from mpc_approx.cli import main

raise SystemExit(main())
