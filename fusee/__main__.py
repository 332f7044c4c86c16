from fusee.cli import main

raise SystemExit(main())
