from vlp.cli import main

main()
