from chainstay.cli.main import main

main()
