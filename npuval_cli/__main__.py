from npuval_cli.main import main

main()
